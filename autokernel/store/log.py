"""A session's SQLite file: an append-only log of events, and texts stored by digest."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from autokernel.core.errors import SetupError
from autokernel.core.events import Event
from autokernel.core.record import digest

FORMAT = 1
_BATCH = 64  # events
_KINDS = {kind.__name__: kind for kind in get_args(Event)}
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS events (position INTEGER PRIMARY KEY, kind TEXT NOT NULL, body TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS texts (digest TEXT PRIMARY KEY, text TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Log:
    """Keeps SQLite's rollback journal: with a write-ahead log, even a reader needs room on the disk."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.path = path
        with self._told():
            # Readers ask for write access too, to roll back what a killed writer left half done.
            mode = "rwc" if create else "rw"
            uri = f"{path.absolute().as_uri()}?mode={mode}"
            self._db = sqlite3.connect(uri, uri=True, timeout=30, check_same_thread=False)
            (self._format,) = self._db.execute("PRAGMA user_version").fetchone()
            if self._format > FORMAT:
                raise SetupError(
                    f"{path} has format {self._format}, and this autokernel reads up to format {FORMAT}. "
                    "Upgrade autokernel to use that session."
                )
            if create and not self._format:
                self._db.executescript(_SCHEMA)
                self._format = FORMAT

    def events(self, after: int = 0) -> list[Event]:
        """All but the first `after`."""
        return list(self.replay(after))

    def replay(self, after: int = 0) -> Iterator[Event]:
        """The same, read in batches: a long log is never all in memory, and no writer waits for long."""
        while self._format and (batch := self._batch(after)):
            yield from batch
            after += len(batch)

    def append(self, *events: Event) -> None:
        """Stores all of them, or none."""
        rows = [(type(event).__name__, event.model_dump_json()) for event in events]
        with self._told(), self._db:
            self._db.executemany("INSERT INTO events (kind, body) VALUES (?, ?)", rows)

    def put(self, text: str) -> str:
        name = digest(text)
        with self._told(), self._db:
            self._db.execute("INSERT OR IGNORE INTO texts VALUES (?, ?)", (name, text))
        return name

    def get(self, name: str) -> str:
        with self._told():
            return self._db.execute("SELECT text FROM texts WHERE digest = ?", (name,)).fetchone()[0]

    def close(self) -> None:
        self._db.close()

    def _batch(self, after: int) -> list[Event]:
        query = "SELECT kind, CAST(body AS BLOB) FROM events WHERE position > ? ORDER BY position LIMIT ?"
        with self._told():
            rows = self._db.execute(query, (after, _BATCH)).fetchall()
        try:
            return [_KINDS[kind].model_validate_json(body) for kind, body in rows]
        except (KeyError, ValueError) as error:
            raise SetupError(f"{self.path} holds a damaged event. Start a new session.") from error

    @contextlib.contextmanager
    def _told(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise SetupError(f"Cannot use the session file {self.path}: {error}.") from error
