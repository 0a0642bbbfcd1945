"""A session's pages in one file that needs nothing else."""

import base64
import gzip
import hashlib
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.dashboard.assets import own_asset, plotly_js
from autokernel.dashboard.history import History
from autokernel.dashboard.pages import Pages, render
from autokernel.pipeline.export import write_export

MOST_CANDIDATES = 400  # with a page of their own, so that the file can still be attached
_OPENING = b"<!doctype html><!-- autokernel report -->"


def write_report(history: History, path: Path) -> None:
    if path.is_dir():
        raise SetupError(f"{path} is a folder. Give --html the name of a file.")
    write_export(path, [_OPENING, _report(history).encode()], _OPENING, "--html")


def _report(history: History) -> str:
    """The overview is plain HTML, so it can be read without scripts. The other pages are packed."""
    pages, numbers = Pages(history), _worth_a_page(history)
    names = [*(f"hotspot/{name}" for name in history.ledger.fronts), *(f"candidate/{n}" for n in numbers)]
    packed = {name: _pack(pages.page(name)) for name in names}
    packed |= {name: _pack(pages.page(name)) for name in pages.system_pages.values()}
    why = (
        f"This report has pages for {len(numbers):,} of the session's {len(history.ledger.candidates):,} "
        "candidates. autokernel dashboard shows them all."
    )
    scripts = [plotly_js().decode(), own_asset("app.js").decode()]
    return render(
        "report",
        model=history.settings.model_path.name,
        overview=pages.page(""),
        packed=packed | {"missing": _pack(pages.missing(why))},
        style=own_asset("style.css").decode(),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _worth_a_page(history: History) -> list[int]:
    """The best, what went to assembly, other elites, the ancestors of the best, and then the newest."""
    ledger = history.ledger
    fronts = ledger.fronts.values()
    best = [front.archive.best for front in fronts if front.archive.best]
    numbers = [
        *(each.number for each in best),
        *sorted(history.assembled.elites if history.assembled else ()),
        *(elite.number for front in fronts for elite in front.archive.ranked),
        *(ancestor.number for each in best for ancestor in each.ancestry(ledger.candidates)),
        *reversed(ledger.candidates),
    ]
    return list(dict.fromkeys(numbers))[:MOST_CANDIDATES]


def _pack(html: str | None) -> str:
    assert html is not None
    return base64.b64encode(gzip.compress(html.encode(), compresslevel=6, mtime=0)).decode()
