"""`autokernel diagnose`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded


@guarded()
def diagnose(
    report: Annotated[Path, typer.Argument(metavar="REPORT.ncu-rep", show_default=False)],
    as_json: Json = False,
) -> None:
    """Name the bottleneck of each kernel in an Nsight Compute report. Needs ncu, but no GPU."""
    from autokernel.agents.diagnosis.counters import by_time
    from autokernel.cli.views.diagnose import show
    from autokernel.profiling.ncu import read_report

    show(by_time(read_report(report)), as_json)
