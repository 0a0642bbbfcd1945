"""Which kernels go to assembly."""

from collections.abc import Collection

from autokernel.core.errors import SetupError
from autokernel.search.candidate import Candidate
from autokernel.search.ledger import Ledger


def timed_elites(ledger: Ledger, chosen: Collection[int] = ()) -> dict[str, list[Candidate]]:
    """By hotspot, the fastest first. A chosen elite is its hotspot's only one, and no block covers it."""
    elites = {name: [e for e in front.archive.ranked if e.fitness] for name, front in ledger.fronts.items()}
    homes = {elite.number: name for name, found in elites.items() for elite in found}
    pinned: dict[str, int] = {}
    for number in chosen:
        if number not in homes:
            raise SetupError(f"Candidate {number} is not a timed elite. See: autokernel status --all")
        name = homes[number]
        for other, rival in pinned.items():
            if rival != number and (_covers(ledger, name, other) or _covers(ledger, other, name)):
                raise SetupError(f"Candidates {rival} and {number} replace the same code. Choose one.")
        pinned[name] = number
    return {
        name: [ledger.candidates[pinned[name]]] if name in pinned else found
        for name, found in elites.items()
        if found and (name in pinned or not any(_covers(ledger, name, other) for other in pinned))
    }


def _covers(ledger: Ledger, name: str, other: str) -> bool:
    return name == other or other in ledger.fronts[name].hotspot.parts
