"""`autokernel check`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import REJECTED, guarded


@guarded()
def check(
    reference: Annotated[
        Path, typer.Argument(metavar="REFERENCE.py", help="Defines Model and get_inputs().")
    ],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE.py", help="Defines ModelNew.")],
    device: Annotated[
        str, typer.Option(metavar="D", help="cpu, cuda or cuda:N. auto: a GPU, if the kernel is for one.")
    ] = "auto",
    target: Annotated[
        str | None, typer.Option(metavar="GPU", help="With no GPU, also compile for one, such as sm_90.")
    ] = None,
    backward: Annotated[
        bool, typer.Option("--backward", help="Also compare every input and parameter gradient.")
    ] = False,
    seed: Annotated[int, typer.Option(metavar="S", help="Of the drawn inputs and weights.")] = 0,
    case: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run this case first, as a rejection names it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Put a kernel through the five stages, and time it if it passes."""
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.check import show
    from autokernel.pipeline.check import check

    place = None if device == "auto" else device
    evaluation = check(
        reference,
        candidate,
        ConsoleProgress(),
        device=place,
        target=target,
        backward=backward,
        seed=seed,
        case=case,
    )
    replay = ["autokernel", "check", str(reference.resolve()), str(candidate.resolve())]
    for flag, value in (("--device", place), ("--target", target), ("--case", evaluation.case)):
        replay += [flag, value] if value else []
    replay += ["--backward"] * backward + ["--seed", str(seed)]
    show(evaluation, shlex.join(replay) if evaluation.rejected else None, as_json)
    if evaluation.rejected:
        raise typer.Exit(REJECTED)
