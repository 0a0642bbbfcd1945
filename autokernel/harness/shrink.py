"""Finds a smaller shape on which a candidate still fails."""

import time
from collections.abc import Callable

from autokernel.harness.cases import Sizes

_MOST_TRIES = 32
_MOST_SECONDS = 10.0


def shrink(sizes: Sizes, fault_at: Callable[[Sizes], str | None]) -> tuple[Sizes, str] | None:
    """The smallest failing sizes that bisection finds, axis by axis, and the fault there."""
    deadline, tries = time.monotonic() + _MOST_SECONDS, 0
    found = None
    for name in sizes:
        passes, guess = 0, 1
        while passes + 1 < sizes[name] and tries < _MOST_TRIES and time.monotonic() < deadline:
            tries += 1
            smaller = {**sizes, name: guess}
            if fault := fault_at(smaller):
                sizes, found = smaller, (smaller, fault)
            else:
                passes = guess
            # Small sizes first, as most faults show at one.
            guess = min(3 * passes, (passes + sizes[name]) // 2)
    return found
