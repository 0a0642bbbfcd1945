"""Spells out a call of the command line, for a run in a process of its own."""

import sys


def command_line(command: str, argument: str | None, /, **flags: object) -> list[str]:
    """A flag that is None is left out, and one that is False is negated."""
    spelled = [_flag(name.replace("_", "-"), value) for name, value in flags.items() if value is not None]
    return [sys.executable, "-P", "-m", "autokernel", command, *spelled, "--", *filter(None, [argument])]


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"
