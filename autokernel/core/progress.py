"""How long-running work tells the user what it is doing."""

from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """Says nothing. The command line overrides both methods."""

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        """A fixed step, shown with the time that it takes."""
        yield

    def note(self, text: str) -> None:
        """One line of plain text."""
