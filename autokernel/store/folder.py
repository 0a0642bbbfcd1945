"""Where sessions live, which one is the latest, and who may write to one."""

import contextlib
import fcntl
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from autokernel.core.errors import SetupError
from autokernel.core.record import digest
from autokernel.store.disk import delete

_PATIENCE_S = 1.0  # a reader holds the lock for an instant, to see whether it is free


@dataclass(frozen=True)
class SessionFolder:
    path: Path

    @classmethod
    def make(cls, path: Path | None, model_path: Path) -> Self:
        """The given folder, or a new one in the user's state folder."""
        if path is None:
            home = _state_path() / "sessions"
            home.mkdir(parents=True, exist_ok=True)
            prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{model_path.stem}-"
            path = Path(tempfile.mkdtemp(prefix=prefix, dir=home))
        elif path.exists() and not path.is_dir():
            raise SetupError(f"{path} is a file. Give --session a folder.")
        path.mkdir(parents=True, exist_ok=True)
        return cls(path.resolve())

    @classmethod
    def find(cls, path: Path | None) -> Self:
        """The given session, or the latest."""
        path = path or latest()
        if path is None:
            raise SetupError("There is no session yet. Start one with: autokernel optimize MODEL.py")
        folder = cls(path.resolve())
        if not folder.log_path.is_file():
            raise SetupError(
                f"There is no session in {path}. Give a session's folder, "
                "or start one with: autokernel optimize MODEL.py"
            )
        return folder

    @property
    def log_path(self) -> Path:
        return self.path / "session.sqlite"

    @property
    def problems_path(self) -> Path:
        return self.path / "session.problems"

    @property
    def tasks_path(self) -> Path:
        return self.path / "session.tasks"

    @property
    def output_path(self) -> Path:
        """What a run prints, if it was started in the background."""
        return self.path / "session.output"

    @property
    def _lock_path(self) -> Path:
        return self.path / "session.lock"

    @property
    def is_in_state_folder(self) -> bool:
        return self.path.parent == (_state_path() / "sessions").resolve()

    def own_paths(self) -> list[Path]:
        """All that a session may put in its folder, which the user may share with other files."""
        folders = (self.problems_path, self.tasks_path, self.path / "session.model")
        journal = self.path / f"{self.log_path.name}-journal"
        return [*filter(Path.is_dir, folders), self.output_path, self.log_path, journal, self._lock_path]

    def command(self, *words: str) -> str:
        """A command on this session, to paste into a shell."""
        return shlex.join(["autokernel", *words, str(self.path)])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this process the one writer. The system frees the lock when the process dies."""
        import filelock  # slow to import, and readers do without it

        lock = filelock.FileLock(self._lock_path)
        try:
            lock.acquire(timeout=_PATIENCE_S)
        except filelock.Timeout:
            raise SetupError(
                f"Another autokernel process is running the session {self.path}. Wait for it or stop it."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def has_writer(self) -> bool:
        # A shared lock on a file opened for reading needs no room, and misleads no other reader.
        try:
            with self._lock_path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def discard(self) -> None:
        """Removes the session's own files, and the folder too unless the user chose it."""
        shutil.rmtree(self.problems_path, ignore_errors=True)
        self.log_path.unlink(missing_ok=True)
        self._lock_path.unlink(missing_ok=True)
        _link_to(self.path).unlink(missing_ok=True)
        if self.is_in_state_folder:
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def remove(self) -> None:
        """Like `discard`, for a session that this process is not running, and with all that it holds."""
        with self.locked():
            for path in self.own_paths():
                delete(path)
            self.discard()


def known_sessions() -> list[SessionFolder]:
    """Those in the state folder, and those that were started or continued elsewhere and are still there."""
    places = [
        *_state_path().glob("sessions/*"),
        *_state_path().glob("elsewhere/*"),
        *filter(None, [latest()]),
    ]
    folders = dict.fromkeys(SessionFolder(place.resolve()) for place in places)
    return [folder for folder in folders if os.path.isfile(folder.log_path)]


def latest() -> Path | None:
    link = _state_path() / "latest"
    return link.readlink() if link.is_symlink() else None


def set_latest(path: Path | None) -> None:
    link = _state_path() / "latest"
    if path is None:
        link.unlink(missing_ok=True)
        return
    _point(link, path)
    if not SessionFolder(path).is_in_state_folder:
        _point(_link_to(path), path)


def _link_to(session_elsewhere: Path) -> Path:
    return _state_path() / "elsewhere" / digest(os.fsencode(session_elsewhere))


def _point(link: Path, path: Path) -> None:
    if not link.is_symlink() or link.readlink() != path:
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_suffix(f".{os.getpid()}")
        draft.unlink(missing_ok=True)
        draft.symlink_to(path)
        draft.replace(link)


def _state_path() -> Path:
    return platformdirs.user_state_path("autokernel")
