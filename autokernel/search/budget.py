"""Limits on a session's totals, and how a resume adds to them."""

import math
from dataclasses import dataclass

from autokernel.core.errors import SetupError
from autokernel.core.events import Budget

DEFAULT_MINUTES = 5.0
DEFAULT_DOLLARS = 5.0


@dataclass
class Spent:
    minutes: float = 0.0
    dollars: float = 0.0
    candidates: int = 0


def require_sensible(given: Budget) -> None:
    for name, amount in given:
        if amount is not None and not 0 < amount < math.inf:
            raise SetupError(f"--{name} must be a finite number above zero, not {amount}.")


def first_limits(given: Budget, *, paid: bool) -> Budget:
    return Budget(
        minutes=given.minutes or (None if given.candidates else DEFAULT_MINUTES),
        dollars=(given.dollars or DEFAULT_DOLLARS) if paid else None,
        candidates=given.candidates,
    )


def raised_limits(limits: Budget, spent: Spent, given: Budget) -> Budget:
    """Adds what is given to what is left.

    Added minutes lift a used-up limit on candidates, and the reverse: they would buy nothing otherwise.
    Only dollars raise the limit on dollars.
    """
    minutes, dollars, candidates = limits.minutes, limits.dollars, limits.candidates
    if given.minutes:
        minutes = max(minutes or 0, spent.minutes) + given.minutes
    elif given.candidates and _reached(minutes, spent.minutes):
        minutes = None
    if given.candidates:
        candidates = max(candidates or 0, spent.candidates) + given.candidates
    elif given.minutes and _reached(candidates, spent.candidates):
        candidates = None
    if given.dollars and dollars is not None:
        dollars += given.dollars
    return Budget(minutes=minutes, dollars=dollars, candidates=candidates)


def used_up(limits: Budget, spent: Spent) -> str | None:
    """The name of the limit that ends the search. Dollars are checked before each call instead."""
    if _reached(limits.candidates, spent.candidates):
        return "candidates"
    return "minutes" if _reached(limits.minutes, spent.minutes) else None


def _reached(limit: float | None, amount: float) -> bool:
    return limit is not None and amount >= limit
