"""Consoles on which text from users and models stays text."""

import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PIPE_WIDTH = 160


def make_console(*, stderr: bool = False) -> "Console":
    from rich.console import Console  # a poll of status --json does without it

    # Under NO_COLOR, Rich would still write bold text and move the cursor.
    styled = False if os.environ.get("NO_COLOR") else None
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, force_terminal=styled)
    if not console.file.isatty():
        console.width = _PIPE_WIDTH
    return console


def plain(text: str) -> str:
    """Without the characters that steer a terminal."""
    return _CONTROL.sub("?", text)


def say(console: "Console", text: str, style: str | None = None) -> None:
    """Adds no line breaks, so that a path or a command can be copied."""
    console.print(plain(text), style=style, soft_wrap=True)
