"""`autokernel bench gpu`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded


@guarded()
def gpu(
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="kernels, models, or one of them, such as llama-8b-decode. Repeatable."
        ),
    ] = None,
    folder: Annotated[
        Path, typer.Option(metavar="DIR", help="Keeps finished work, so that a stopped run goes on.")
    ] = Path("autokernel-bench-gpu"),
    tries: Annotated[int, typer.Option(metavar="N", min=1, help="Variants to time for each kernel.")] = 8,
    minutes: Annotated[float, typer.Option(metavar="M", min=0.1, help="Of search for each model.")] = 5,
    as_json: Json = False,
) -> None:
    """Time memory-bound kernels against a copy, and whole models against max-autotune, in bfloat16."""
    from autokernel.bench.gpu import bench_gpu
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.bench_gpu import show

    show(bench_gpu(folder, only or (), tries, minutes, ConsoleProgress()), as_json)
