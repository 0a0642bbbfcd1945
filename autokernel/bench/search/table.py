"""The measured speed of every kernel in a grid of the generator's choices for one region."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evidence
from autokernel.core.knob import Choices, Knob
from autokernel.core.profile import Ceilings, Hardware, Hotspot
from autokernel.core.record import Record

BUNDLED = Path(__file__).parent / "tables"


class Kind(Record):
    """What places a kernel in a cell."""

    evidence: Evidence
    traits: tuple[str, ...]


class Table(Record):
    name: str
    model: str
    hardware: Hardware
    ceilings: Ceilings
    hotspot: Hotspot  # its eager time is the one measured with the kernels
    problem: str  # the source of the region
    knobs: tuple[Knob, ...]
    kinds: tuple[Kind, ...]
    points: tuple[int, ...]  # the kernel at each point of `grid(knobs)`; choices may print the same source
    kind_of: tuple[int, ...]  # of each kernel
    speedups: tuple[tuple[float, ...], ...]  # by pass, of each kernel. 0 if its result was wrong

    def kind(self, kernel: int) -> Kind:
        return self.kinds[self.kind_of[kernel]]

    def truth(self, seen: int) -> list[float]:
        """Each kernel's speedup by all passes but the one that a search sees, so that luck earns nothing."""
        others = [speedups for position, speedups in enumerate(self.speedups) if position != seen]
        return [statistics.median(passes) for passes in zip(*others, strict=True)]


def grid(knobs: Sequence[Knob]) -> Iterator[Choices]:
    for values in itertools.product(*(knob.values for knob in knobs)):
        yield {knob.name: value for knob, value in zip(knobs, values, strict=True)}


def narrowed(knobs: Sequence[Knob], most_points: int) -> tuple[Knob, ...]:
    """Gives each knob its next value in turn while the grid fits, so that nobody picks the sub-space."""
    counts = [1] * len(knobs)
    for count in range(2, 1 + max((len(knob.values) for knob in knobs), default=0)):
        for position, knob in enumerate(knobs):
            if count <= len(knob.values) and math.prod(counts) // counts[position] * count <= most_points:
                counts[position] = count
    kept = zip(knobs, counts, strict=True)
    return tuple(knob.model_copy(update={"values": knob.values[:n]}) for knob, n in kept if n > 1)


def read_tables(folder: Path) -> list[Table]:
    tables = []
    for file in sorted(folder.glob("*.json")):
        try:
            tables.append(Table.model_validate_json(file.read_text(encoding="utf-8-sig")))
        except (ValidationError, UnicodeError) as error:
            raise SetupError(f"{file} is not a table of measurements. Move it, or measure again.") from error
    if not tables:
        raise SetupError(f"{folder} holds no tables. Make some: autokernel bench search --measure MODEL.py")
    return tables
