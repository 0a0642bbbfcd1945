"""`autokernel profile`."""

from typing import Annotated

import typer

from autokernel.cli.arguments import Checkpoint, Init, Inputs, Json, Model
from autokernel.cli.exits import guarded


@guarded()
def profile(
    model: Model,
    inputs: Inputs = None,
    init: Init = None,
    checkpoint: Checkpoint = None,
    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[
        str | None, typer.Option(metavar="T", help="Cast to float32, float16 or bfloat16.")
    ] = None,
    dynamic: Annotated[bool, typer.Option(help="Batch and length vary in use.")] = False,
    as_json: Json = False,
) -> None:
    """Show where a model spends its time, and what each hotspot could gain."""
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.profile import show
    from autokernel.core.profile import Placement
    from autokernel.pipeline.named_model import model_file
    from autokernel.pipeline.profile import profile

    progress = ConsoleProgress()
    path = model_file(model, inputs or (), init, checkpoint, progress)
    show(profile(path, progress, Placement(device=device, dtype=dtype, dynamic=dynamic)), as_json)
