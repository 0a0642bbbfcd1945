"""Progress on stderr: a spinner in a terminal, plain lines in a pipe."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as rich_progress

from autokernel.cli.console import make_console, plain, say
from autokernel.core.progress import Progress


class ConsoleProgress(Progress):
    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self._spinners = rich_progress.Progress(
            rich_progress.SpinnerColumn(),
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing takes a core from whatever is being timed
            redirect_stdout=False,
        )

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        start = time.monotonic()
        with self._spinning(title) if self._console.is_terminal else self._announced(title):
            yield
        say(self._console, f"{title}: done in {time.monotonic() - start:.1f} s", "dim")

    def note(self, text: str) -> None:
        say(self._console, text)

    @contextmanager
    def _announced(self, title: str) -> Iterator[None]:
        self.note(f"{title} ...")
        yield

    @contextmanager
    def _spinning(self, title: str) -> Iterator[None]:
        task = self._spinners.add_task(plain(title))
        self._spinners.start()
        try:
            yield
        finally:
            self._spinners.remove_task(task)
            if not self._spinners.tasks:
                self._spinners.stop()
