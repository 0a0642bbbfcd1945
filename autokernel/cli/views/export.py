"""What an export wrote."""

from typing import TYPE_CHECKING

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json
from autokernel.cli.views.race import race_json

if TYPE_CHECKING:
    from autokernel.pipeline.export import Export


def show(exported: "Export", as_json: bool) -> None:
    if as_json:
        written = exported.written and str(exported.written)
        return print_json(written=written, result=race_json(exported.race), outcome=exported.outcome)
    console = make_console()
    if exported.written is None:
        return say(console, f"Nothing to export. {exported.outcome}")
    say(console, exported.outcome)
    say(console, f"Wrote {exported.written}")
    if exported.next_step:
        say(console, f"Next: {exported.next_step}")
