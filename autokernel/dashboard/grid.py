"""A hotspot's archive as a table. A cell has many axes, so rows and columns each take several."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autokernel.search.archive import Archive, Cell
from autokernel.search.candidate import Candidate

_ABSENT = {
    "packs_weights": "unpacked weights",
    "vector_bits": "no vectors",
    "prefetches": "no prefetch",
    "traits": "no other trait",
}


class Grid(NamedTuple):
    common: str  # what holds for every cell
    columns: list[str]
    rows: list[tuple[str, list[Candidate | None]]]


def grid_of(archive: Archive) -> Grid | None:
    elites = {cell: elite for cell, elite in archive.cells.items() if cell}
    if not elites:
        return None
    spread = {axis: len({getattr(cell, axis) for cell in elites}) for axis in Cell._fields}
    across: list[str] = []
    down: list[str] = []
    for axis in sorted((axis for axis in spread if spread[axis] > 1), key=lambda axis: -spread[axis]):
        min(across, down, key=lambda side: math.prod(spread[each] for each in side)).append(axis)

    def headings(axes: Sequence[str]) -> list[str]:
        ordered = sorted(elites, key=lambda cell: [getattr(cell, axis) for axis in axes])
        return list(dict.fromkeys(_describe(cell, axes) for cell in ordered))

    placed = {(_describe(cell, down), _describe(cell, across)): elite for cell, elite in elites.items()}
    any_cell, columns = next(iter(elites)), headings(across)
    return Grid(
        common=_describe(
            any_cell, [axis for axis in spread if spread[axis] == 1 and getattr(any_cell, axis)]
        ),
        columns=columns,
        rows=[(row, [placed.get((row, column)) for column in columns]) for row in headings(down)],
    )


def _describe(cell: Cell, axes: Sequence[str]) -> str:
    """In the cell's own words: those that go missing when an axis is emptied."""
    words = []
    for axis in axes:
        without = str(cell._replace(**{axis: type(getattr(cell, axis))()})).split(", ")
        own = [word for word in str(cell).split(", ") if word not in without]
        words += own or [_ABSENT.get(axis, f"no {axis.replace('_', ' ')}")]
    return ", ".join(words)
