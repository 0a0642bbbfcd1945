"""`autokernel bench models`."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json
from autokernel.cli.exits import guarded


@guarded()
def models(
    files: Annotated[list[Path], typer.Argument(metavar="MODEL.py...", help="Model files.")],
    minutes: Annotated[float, typer.Option(min=0.01, metavar="M", help="Of search for each model.")] = 10,
    folder: Annotated[
        Path, typer.Option(metavar="DIR", help="Keeps finished work, so that a stopped run goes on.")
    ] = Path("autokernel-bench-models"),
    page: Annotated[
        Path | None,
        typer.Option(metavar="FILE.md", help="Rewrite this page's tables, and models.png beside it."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Optimize models on the CPU, and race them against eager, torch.compile and ONNX Runtime."""
    from autokernel.bench.models import page as pages
    from autokernel.bench.models.figures import geometric_mean
    from autokernel.bench.models.run import bench_models
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.printing import print_json

    if page:
        pages.require_block(page)
    found = bench_models(files, minutes, folder, ConsoleProgress())
    if as_json:
        print_json(
            models=[each.model_dump(mode="json") for each in found], geometric_mean=geometric_mean(found)
        )
    else:
        print(pages.markdown(found))
    if page:
        pages.write_into(page, found)
        pages.plot(found, page.with_name("models.png"))
