"""`autokernel profile`."""

from autokernel.cli.arguments import Json, ModelPath
from autokernel.cli.exits import guarded


@guarded()
def profile(model: ModelPath, as_json: Json = False) -> None:
    """Show where a model spends its time, and what each hotspot could gain."""
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.profile import show
    from autokernel.pipeline.profile import profile

    show(profile(model, ConsoleProgress()), as_json)
