"""The best correct candidate of each kind."""

from typing import NamedTuple

from autokernel.search.candidate import Candidate


class Cell(NamedTuple):
    """A kind of kernel, told from its syntax tree and from what was built and run."""

    backend: str
    launches: int
    packs_weights: bool
    vector_bits: int
    accumulators: int
    prefetches: bool
    threads: int
    shared_memory: int
    tensor_cores: bool
    shuffles: bool
    traits: tuple[str, ...]

    def __str__(self) -> str:
        words = [
            self.backend,
            f"{_span(self.launches)} launches",
            self.packs_weights and "packed weights",
            self.vector_bits and f"{self.vector_bits}-bit",
            self.accumulators and f"{_span(self.accumulators)} accumulators",
            self.prefetches and "prefetch",
            self.threads and f"{_span(self.threads)} threads",
            self.shared_memory and ("shared memory" if self.shared_memory == 1 else "much shared memory"),
            self.tensor_cores and "tensor cores",
            self.shuffles and "shuffles",
            *self.traits,
        ]
        return ", ".join(word for word in words if isinstance(word, str))


_MUCH_SHARED_BYTES = 48 * 1024  # more limits how many blocks share a multiprocessor


def _span(bits: int) -> str:
    return str(bits) if bits < 2 else f"{2 ** (bits - 1)}-{2**bits - 1}"


def cell_of(candidate: Candidate) -> Cell | None:
    """Counts are grouped by powers of two. Candidates without evidence share the cell None."""
    evidence = candidate.evaluation.evidence if candidate.evaluation else None
    if evidence is None:
        return None
    vector_bits, prefetches = evidence.vector_bits, evidence.prefetches
    threads = shared_bytes = 0
    tensor_cores = shuffles = False
    for kernel in evidence.resources:
        vector_bits = max(vector_bits, kernel.load_bits)
        threads = max(threads, kernel.threads)
        shared_bytes = max(shared_bytes, kernel.shared_bytes)
        prefetches |= kernel.async_copies
        tensor_cores |= kernel.tensor_cores
        shuffles |= kernel.shuffles
    return Cell(
        evidence.backend,
        evidence.launches.bit_length(),
        evidence.prepared_bytes > 0,
        vector_bits,
        evidence.accumulators.bit_length(),
        prefetches,
        threads.bit_length(),
        (shared_bytes > 0) + (shared_bytes > _MUCH_SHARED_BYTES),
        tensor_cores,
        shuffles,
        candidate.draft.traits,
    )


class Archive:
    """`unproven` also admits candidates that could only be compiled, for a policy to build on."""

    def __init__(self, *, unproven: bool = False) -> None:
        self._unproven = unproven
        self.cells: dict[Cell | None, Candidate] = {}
        self.best: Candidate | None = None

    def offer(self, candidate: Candidate) -> bool:
        """Whether the candidate became an elite."""
        if not (candidate.accepted or (self._unproven and not candidate.rejected)):
            return False
        cell = cell_of(candidate)
        holder = self.cells.get(cell)
        if holder and holder.fitness >= candidate.fitness:
            return False
        self.cells[cell] = candidate
        if self.best is None or candidate.fitness > self.best.fitness:
            self.best = candidate
        return True

    @property
    def ranked(self) -> list[Candidate]:
        """The elites, the fastest first."""
        return sorted(self.cells.values(), key=lambda elite: (-elite.fitness, elite.number))
