"""The library of winners and lessons that outlives sessions: one SQLite file in the user's data folder."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

import platformdirs

from autokernel.core.errors import SetupError
from autokernel.core.knob import Choices
from autokernel.core.plan import Recollection
from autokernel.core.record import Record

_SCHEMA = """
CREATE TABLE IF NOT EXISTS regions (
    region TEXT, hardware TEXT, backend TEXT, body TEXT NOT NULL, PRIMARY KEY (region, hardware, backend)
)
"""


class Memory(Record):
    """What is known of one region on one kind of hardware, with one back end."""

    region: str  # the hash of its structure, shapes and dtypes
    hardware: str
    backend: str
    name: str
    likeness: str  # the same for similar regions
    size: int  # tells the most similar among those
    shapes: tuple[str, ...]
    model: str
    saved: datetime
    recollection: Recollection
    changes: Choices  # the winner's choices that are not the generator's defaults


def library_path() -> Path:
    return platformdirs.user_data_path("autokernel") / "memory.sqlite"


def memories(hardware: str | None = None) -> list[Memory]:
    if not library_path().exists():
        return []
    with _library() as database:
        query = (
            "SELECT body FROM regions WHERE ?1 IS NULL OR hardware = ?1 ORDER BY hardware, region, backend"
        )
        return [memory for (body,) in database.execute(query, (hardware,)) if (memory := _read(body))]


def keep(memory: Memory, merge: Callable[[Memory, Memory], Memory]) -> None:
    """Stores `memory`, or `merge(old, memory)`. No other run can write in between."""
    key = memory.region, memory.hardware, memory.backend
    with _library() as database:
        database.execute("BEGIN IMMEDIATE")
        row = database.execute(
            "SELECT body FROM regions WHERE (region, hardware, backend) = (?, ?, ?)", key
        ).fetchone()
        if old := row and _read(row[0]):
            memory = merge(old, memory)
        database.execute("REPLACE INTO regions VALUES (?, ?, ?, ?)", (*key, memory.model_dump_json()))


def clear() -> None:
    """Works on a damaged library too."""
    library_path().unlink(missing_ok=True)
    library_path().with_name("memory.sqlite-journal").unlink(missing_ok=True)


def _read(body: str) -> Memory | None:
    """None for what another release wrote in a form that this one cannot read."""
    try:
        return Memory.model_validate_json(body)
    except ValueError:
        return None


@contextlib.contextmanager
def _library() -> Iterator[sqlite3.Connection]:
    path = library_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
            database.execute(_SCHEMA)
            yield database
    except (sqlite3.DatabaseError, OSError) as error:
        raise SetupError(
            f"Cannot use the library {path}: {error}. If it is damaged, run: autokernel memory --clear"
        ) from error
