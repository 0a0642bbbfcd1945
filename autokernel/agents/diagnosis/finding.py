"""One thing that holds a kernel back."""

from collections.abc import Iterable
from typing import NamedTuple

from autokernel.core.knob import Concern

# A kernel's plain bound ranks here, so a flaw comes first only if it costs more than this.
BOUND_WEIGHT = 0.25


class Finding(NamedTuple):
    tag: str  # as playbooks spell it
    concern: Concern
    weight: float  # roughly the share of the time that it costs
    text: str
    remedy: str


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.weight)
