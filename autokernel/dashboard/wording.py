"""How figures and candidates are spelled, in tables and charts alike. Each function is a template filter."""

import math
import re
from typing import Literal

from autokernel.core.profile import Hotspot
from autokernel.pipeline import status
from autokernel.search.candidate import Candidate

Verdict = Literal["timed", "untimed", "rejected", "not run", "not checked here"]

_SWITCHES = re.compile(r"TORCHINDUCTOR_\w+=1( TORCHINDUCTOR_\w+=1)*")


def figure(value: float) -> str:
    """Three digits, and no exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent)}f}"


def duration(ms: float) -> str:
    if ms >= 1000:
        return f"{figure(ms / 1000)} s"
    return f"{figure(ms)} ms" if ms >= 1 else f"{figure(ms * 1000)} µs"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def dollars(amount: float) -> str:
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def switches_in_words(text: str) -> str:
    """For a baseline's name. The raw timings keep the variables that reproduce it."""

    def words(found: re.Match[str]) -> str:
        return ", ".join(re.findall(r"TORCHINDUCTOR_(\w+)", found[0])).lower().replace("_", "-")

    return _SWITCHES.sub(words, text)


def verdict(candidate: Candidate) -> Verdict:
    if candidate.evaluation is None:
        return "not checked here"
    if candidate.accepted:
        return "timed" if candidate.timing else "untimed"
    return "rejected" if candidate.rejected else "not run"


def speed(candidate: Candidate) -> str:
    """Its speedup over the eager region, or why it has none."""
    return verdict(candidate) if candidate.speedup is None else f"{figure(candidate.speedup)}x"


def origin(candidate: Candidate) -> str:
    return status.tell_origin(candidate.request.task, candidate.request.pair)


def label(hotspot: Hotspot) -> str:
    """Several hotspots may share a name."""
    return f"{hotspot.name} {hotspot.id[:4]}"
