"""Lists sessions and the build cache, and frees their disk. Imports no torch."""

import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal

from autokernel.core.errors import SetupError
from autokernel.core.record import Record
from autokernel.pipeline.session import read_session
from autokernel.pipeline.status import State, state_of
from autokernel.sandbox.folder import lasting_caches
from autokernel.store.disk import bytes_in, delete
from autokernel.store.folder import SessionFolder, known_sessions, latest, set_latest

_DAY_S = 86_400


class Listed(Record):
    session: Path
    model: Path | None
    state: State | Literal["unreadable"]
    changed: datetime
    bytes: int
    speedup: float | None  # None unless its result won


class Freed(Record):
    removed: tuple[Path, ...]
    kept: dict[Path, str]  # with the reason
    bytes: int


def list_sessions(paths: Sequence[Path] = (), older_than_days: float | None = None) -> list[Listed]:
    """The given sessions or all that are known, the oldest first."""
    if older_than_days is not None and not 0 <= older_than_days < math.inf:
        raise SetupError(f"--older-than must be a number of days, zero or more, not {older_than_days}.")
    folders = dict.fromkeys(map(SessionFolder.find, paths)) or known_sessions()
    listed = sorted(map(_describe, folders), key=lambda each: each.changed)
    if older_than_days is None:
        return listed
    now = datetime.now().astimezone()
    return [each for each in listed if (now - each.changed).total_seconds() > older_than_days * _DAY_S]


def cache_bytes() -> int:
    return sum(map(bytes_in, _caches()))


def free(sessions: Sequence[Listed], *, cache: bool) -> Freed:
    removed, kept, freed = [], {}, 0
    for each in sessions:
        folder = SessionFolder(each.session)
        if each.state == "running":
            kept[folder.path] = "it is running"
        elif each.state == "unreadable" and not folder.is_in_state_folder:
            kept[folder.path] = f"{folder.log_path.name} is unreadable, and may be another program's"
        else:
            try:
                folder.remove()
            except (SetupError, OSError) as error:
                kept[folder.path] = str(error)
            else:
                removed.append(folder.path)
                freed += each.bytes
    if latest() in removed:
        others = max(known_sessions(), key=lambda folder: folder.log_path.stat().st_mtime, default=None)
        set_latest(others.path if others else None)
    running = next((folder for folder in known_sessions() if folder.has_writer()), None)
    for place in filter(bytes_in, _caches() if cache else ()):
        if running:
            kept[place] = f"the running session {running.path} uses it"
        else:
            removed.append(place)
            freed += bytes_in(place)
            for entry in place.iterdir():  # the folder itself may be mounted in a worker of `check`
                delete(entry)
    return Freed(removed=tuple(removed), kept=kept, bytes=freed)


def _caches() -> list[Path]:
    """One lies among everyone's temporary files, so a link in its place is not trusted."""
    return [place for place in lasting_caches() if not place.is_symlink()]


def _describe(folder: SessionFolder) -> Listed:
    running = folder.has_writer()
    listed = Listed(
        session=folder.path,
        model=None,
        state="running" if running else "unreadable",
        changed=datetime.fromtimestamp(folder.log_path.stat().st_mtime).astimezone(),
        bytes=sum(map(bytes_in, folder.own_paths())),
        speedup=None,
    )
    try:
        with read_session(folder.path) as session:
            race = session.race
    except SetupError:
        return listed
    known = {
        "model": session.settings.model_path,
        "state": state_of(session, running=running),
        "speedup": race.speedup if race and race.won else None,
    }
    return listed.model_copy(update=known)
