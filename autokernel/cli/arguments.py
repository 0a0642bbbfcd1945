"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL.py", help="Defines Model and get_inputs(). Or hf:NAME, or package.module:Name."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="[NAME=]SHAPE[:DTYPE[:BELOW]]", help="An input, like 1x3x224x224."),
]
Init = Annotated[
    str | None, typer.Option(metavar="ARGUMENTS", help="For the class or factory, as in Python.")
]
Checkpoint = Annotated[Path | None, typer.Option(metavar="FILE", help="Load these weights into it.")]
SessionPath = Annotated[Path | None, typer.Argument(metavar="[DIR]", help="A session. Default: the latest.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RayAddress = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Evaluate on this Ray cluster.")]
Minutes = Annotated[float | None, typer.Option(metavar="M", help="Minutes of search.")]
Dollars = Annotated[float | None, typer.Option(metavar="D", help="Dollars for LLM calls.")]
Candidates = Annotated[int | None, typer.Option(metavar="N", help="Candidates to try.")]
