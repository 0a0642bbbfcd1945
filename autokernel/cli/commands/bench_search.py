"""`autokernel bench search`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded
from autokernel.core.errors import SetupError

Tables = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Tables of measurements. Default: the bundled ones.")
]
Seeds = Annotated[int, typer.Option(min=1, max=1000, help="Runs of each policy on each region.")]
Candidates = Annotated[int, typer.Option(min=1, max=1000, help="Candidates for each run.")]
Replay = Annotated[
    int,
    typer.Option(min=0, max=100_000, help="Time a replay of so many candidates, and of ten times as many."),
]
Plot = Annotated[Path, typer.Option(metavar="FILE", help="The plot: .png, .svg or .pdf.")]
Measure = Annotated[
    list[Path] | None, typer.Option(metavar="MODEL.py", help="First measure this model's tables into DIR.")
]
Regions = Annotated[int, typer.Option(min=1, help="With --measure: regions of each model.")]
Points = Annotated[int, typer.Option(min=4, max=1000, help="With --measure: kernels in a table, at most.")]
Seconds = Annotated[float, typer.Option(min=0, max=3600, help="With --measure: time for one table.")]


@guarded()
def search(
    tables: Tables = None,
    seeds: Seeds = 10,
    candidates: Candidates = 50,
    replay: Replay = 10_000,
    plot: Plot = Path("search.png"),
    measure: Measure = None,
    regions: Regions = 2,
    points: Points = 216,
    seconds: Seconds = 45,
    as_json: Json = False,
) -> None:
    """Compare the search policies with random sampling, on tables of real measurements."""
    from importlib.util import find_spec

    from autokernel.bench.search import report
    from autokernel.bench.search.table import BUNDLED, read_tables
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.bench_search import show

    if find_spec("matplotlib") is None:
        raise SetupError("The plot needs matplotlib. Install it: pip install matplotlib")
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"Give --plot a name that ends in .png, .svg or .pdf, not {plot.name}.")
    progress = ConsoleProgress()
    for model in measure or ():
        from autokernel.bench.search.measure import Size, measure_model

        if tables is None:
            raise SetupError("--measure needs a folder for its tables. Add --tables DIR.")
        measure_model(model, tables, Size(regions, points, seconds), progress)
    result = report.run(read_tables(tables or BUNDLED), seeds, candidates, replay, progress)
    show(result, as_json)
    report.plot(result, plot)
    progress.note(f"The plot is in {plot}.")
