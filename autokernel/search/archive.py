"""The best correct candidate of each kind."""

from typing import NamedTuple

from autokernel.core.evaluation import Evaluation


class Cell(NamedTuple):
    """A kind of kernel, told from what was built and run."""

    backend: str
    launches: int
    packs_weights: bool
    vector_bits: int
    accumulators: int
    prefetches: bool


def cell_of(evaluation: Evaluation) -> Cell | None:
    """Counts are grouped by powers of two. Candidates without evidence share the cell None."""
    evidence = evaluation.evidence
    if evidence is None:
        return None
    return Cell(
        evidence.backend,
        evidence.launches.bit_length(),
        evidence.prepared_bytes > 0,
        evidence.vector_bits,
        evidence.accumulators.bit_length(),
        evidence.prefetches,
    )


def fitness(evaluation: Evaluation) -> float:
    """The paired speedup, which a drifting machine moves less than a time. Untimed candidates come last."""
    return evaluation.timing.speedup if evaluation.timing else 0.0


class Entry(NamedTuple):
    number: int
    evaluation: Evaluation


class Archive:
    def __init__(self) -> None:
        self._cells: dict[Cell | None, Entry] = {}

    def offer(self, number: int, evaluation: Evaluation) -> bool:
        """Whether the candidate became an elite."""
        cell = cell_of(evaluation)
        holder = self._cells.get(cell)
        if not evaluation.accepted or (holder and fitness(holder.evaluation) >= fitness(evaluation)):
            return False
        self._cells[cell] = Entry(number, evaluation)
        return True

    @property
    def elites(self) -> list[Entry]:
        """The fastest first."""
        return sorted(self._cells.values(), key=lambda elite: (-fitness(elite.evaluation), elite.number))
