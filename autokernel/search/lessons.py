"""What a hotspot's search found out, in sentences that a later coder can use."""

import math

from autokernel.search.candidate import IMPROVEMENT, Candidate
from autokernel.search.front import Front

_GAINS, _LOSSES = 4, 2
_LENGTH = 300


def lessons(front: Front) -> list[str]:
    """The changes that gained most, and those that lost most."""
    measured = [(gain, change) for c in front.candidates if (gain := c.gain) and (change := change_of(c))]
    noise = math.log(IMPROVEMENT)
    gains = sorted((pair for pair in measured if pair[0] > noise), reverse=True)[:_GAINS]
    losses = sorted(pair for pair in measured if pair[0] < -noise)[:_LOSSES]
    return [
        f"The speed changed by {math.expm1(gain):+.0%} after this: {change}"
        for gain, change in gains + losses
    ]


def change_of(candidate: Candidate) -> str | None:
    """How it differs from its base: the generator's choices, the constants, or what an LLM was asked for."""
    if changes := candidate.changes:
        return ", ".join(f"{name}={value}" for name, value in changes.items())
    if candidate.request.task == "tune":
        return ", ".join(f"{name}={values[0]}" for name, values in (candidate.draft.tunables or {}).items())
    return " ".join((candidate.request.aim.intention or candidate.asked_for or "").split())[:_LENGTH] or None
