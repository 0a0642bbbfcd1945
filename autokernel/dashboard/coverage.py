"""What ran on kernels in the latest race, and what stayed on PyTorch. Read from the files that raced."""

import re
from dataclasses import dataclass

from autokernel.core.profile import Hotspot
from autokernel.core.record import digest
from autokernel.pipeline.session import Session
from autokernel.search.candidate import Candidate

_KERNEL_FILE = re.compile(r"kernels/.*_([^_]+)\.py")  # ends in its hotspot's id
_STATEMENT = re.compile(r"^    (\w+) = ", re.MULTILINE)
_INDUCTOR = re.compile(r"^@through_\w*inductor", re.MULTILINE)
_RUNTIME_IMPORT = re.compile(r"^(\s*from\s+)\.\.runtime\b", re.MULTILINE)


@dataclass(frozen=True)
class Coverage:
    kernels: dict[str, Candidate | None]  # by hotspot. None if no candidate has the file's text
    left: list[tuple[Hotspot, float]]  # fine hotspots, with the share of eager's time that stayed
    replaced_share: float
    inductor: bool  # whether it compiled some of what stayed
    substitutes: bool  # whether the kernels replace a function or the whole model, and not parts of graphs

    @property
    def left_share(self) -> float:
        return sum(share for _, share in self.left)

    @property
    def outside_share(self) -> float:
        return 1 - self.left_share - self.replaced_share

    @property
    def library_calls(self) -> list[str]:
        """The operators that the kernels themselves leave to PyTorch."""
        evaluations = [each.evaluation for each in self.kernels.values() if each and each.evaluation]
        return sorted({name for each in evaluations if each.evidence for name in each.evidence.on_pytorch})

    def stayed(self, hotspot: Hotspot) -> bool:
        return any(hotspot.id == other.id for other, _ in self.left)


def coverage_of(session: Session) -> Coverage | None:
    if session.result is None or session.profile is None:
        return None
    files, hotspots = session.result.files, session.profile.hotspots
    kernels = {}
    for found in filter(None, map(_KERNEL_FILE.fullmatch, files)):
        if front := session.ledger.fronts.get(found[1]):
            source = _RUNTIME_IMPORT.sub(r"\1autokernel.runtime", session.log.get(files[found[0]]))
            kernels[front.hotspot.id] = front.by_source.get(digest(source))
    programs = {
        graph.fingerprint: session.log.get(files[path])
        for graph in session.profile.graphs
        if (path := f"graph_{graph.fingerprint}.py") in files
    }
    spelled_out = {fingerprint: set(_STATEMENT.findall(text)) for fingerprint, text in programs.items()}
    calls = {graph.fingerprint: graph.calls for graph in session.profile.graphs}

    def share_left(hotspot: Hotspot) -> float:
        if hotspot.substitution or not hotspot.occurrences:
            return 0.0 if hotspot.id in kernels else hotspot.share
        stayed = sum(
            calls[place.graph]
            for place in hotspot.occurrences
            if place.graph not in programs or not spelled_out[place.graph].isdisjoint(place.members)
        )
        return hotspot.share * stayed / hotspot.calls

    fine = [(hotspot, share_left(hotspot)) for hotspot in hotspots if hotspot.grain == "fine"]
    return Coverage(
        kernels=kernels,
        left=sorted((pair for pair in fine if pair[1]), key=lambda pair: -pair[1]),
        replaced_share=sum(hotspot.share - share for hotspot, share in fine),
        inductor=any(map(_INDUCTOR.search, programs.values())),
        substitutes=any(hotspot.substitution for hotspot in hotspots),
    )
