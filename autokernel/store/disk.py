"""Room on the disk. A full one is told from other faults, so that no model or candidate is blamed."""

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

from autokernel.core.errors import MachineError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SIGNS = (*map(os.strerror, _NO_ROOM), "File size limit exceeded", "disk is full")
_MEBIBYTE = 1 << 20
_SUSPECTED_MEBIBYTES = 64  # a compiler that fails for want of room frees what it had written


class DiskFullError(MachineError):
    pass


def mentions_full_disk(text: str) -> bool:
    return any(sign.lower() in text.lower() for sign in _SIGNS)


def require_room(session_path: Path | None, failure: str = "") -> None:
    """Raises unless a file can be written wherever a run writes. `failure` is what just went wrong."""
    mebibytes = _SUSPECTED_MEBIBYTES if mentions_full_disk(failure) else 1
    cache_path = platformdirs.user_cache_path("autokernel")
    for place in filter(None, (session_path, Path(tempfile.gettempdir()), cache_path)):
        try:
            place.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=place) as probe:
                for _ in range(mebibytes):
                    probe.write(os.urandom(_MEBIBYTE))  # zeros take no room where files are compressed
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise DiskFullError(
                    f"The disk is full: cannot write in {place} ({error.strerror}). Free some space there"
                    + (", then go on with autokernel resume." if session_path else ".")
                ) from error


def bytes_in(path: Path) -> int:
    """Of a file, or of the files in a folder. No link is followed."""
    total = 0
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in inside if _is_folder(path) else [path]:
        with contextlib.suppress(FileNotFoundError):  # a run may be removing it
            total += file.lstat().st_size
    return total


def delete(path: Path) -> None:
    """A file, a folder or a link, but not what the link leads to."""
    shutil.rmtree(path) if _is_folder(path) else path.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
