"""A call that a patch leaves to the original code."""

from typing import NamedTuple


class Miss(NamedTuple):
    """Why the original code ran."""

    kind: str
    reason: str


class MissError(RuntimeError):
    """A miss under AUTOKERNEL_STRICT=1."""


class MissWarning(UserWarning):
    """The first miss of its kind."""


def failed_build(error: Exception) -> Miss:
    return Miss("build", f"{type(error).__name__}: {error}")
