"""Tables and JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from autokernel.cli.console import plain

if TYPE_CHECKING:
    from rich.console import Console


def print_table(console: "Console", headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that ends in ">" marks a column of numbers."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        numeric = header.endswith(">")
        table.add_column(header.removesuffix(">"), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(plain(str(cell)) for cell in row))
    if table.row_count:
        console.print("", table, "", sep="\n")


def print_json(**fields: object) -> None:
    print(json.dumps(fields, indent=2))
