"""Runs Nsight Compute on a candidate's launches. Imports no torch."""

from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem


def collect(problem: Problem, source: str, env: dict[str, str] | None = None) -> Counters:
    return Counters(unavailable="Nsight Compute is not in this release.")
