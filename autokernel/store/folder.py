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
        if self.path.parent == _state_path().resolve() / "sessions":
            with contextlib.suppress(OSError):
                self.path.rmdir()


def latest() -> Path | None:
    link = _state_path() / "latest"
    return link.readlink() if link.is_symlink() else None


def set_latest(path: Path | None) -> None:
    link = _state_path() / "latest"
    if path is None:
        link.unlink(missing_ok=True)
    elif path != latest():
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_suffix(f".{os.getpid()}")
        draft.unlink(missing_ok=True)
        draft.symlink_to(path)
        draft.replace(link)


def _state_path() -> Path:
    return platformdirs.user_state_path("autokernel")
