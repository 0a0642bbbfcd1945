"""`autokernel dashboard` and `autokernel report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Json, SessionPath
from autokernel.cli.exits import guarded

Port = Annotated[
    int, typer.Option(min=0, max=65535, metavar="N", show_default=False, help="Default: any free port.")
]
Html = Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")]


@guarded()
def dashboard(session: SessionPath = None, port: Port = 0) -> None:
    """Show a session in the browser, live during a run. Prints the address."""
    from autokernel.dashboard.server import serve

    def announce(address: str) -> None:
        print(address, flush=True)
        print("Open that address in a browser. Ctrl-C stops the dashboard.", file=sys.stderr)

    serve(session, port, announce)


@guarded()
def report(session: SessionPath = None, *, html: Html, as_json: Json = False) -> None:
    """Write a session's result and views into one self-contained HTML file."""
    from autokernel.cli.console import make_console, say
    from autokernel.cli.views.printing import print_json
    from autokernel.cli.views.race import race_json
    from autokernel.dashboard.history import read_history
    from autokernel.dashboard.report import write_report
    from autokernel.pipeline.outcome import outcome

    with read_history(session) as history:
        write_report(history, html)
    if as_json:
        return print_json(written=str(html), result=race_json(history.race), outcome=outcome(history))
    say(make_console(), f"{outcome(history)}\nWrote {html}")
