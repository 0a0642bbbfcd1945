"""Writes the patch in git's format, byte for byte, whatever the model file's encoding."""

import difflib
import io
import os
from collections.abc import Iterator
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.patch.edit import edited_source
from autokernel.patch.folder import Files, folder_name


def patch_root(model_path: Path) -> Path:
    """Where to run `git apply`: the root of the model's repository, or else the model's folder."""
    path = model_path.resolve()
    return next((folder for folder in path.parents if (folder / ".git").exists()), path.parent)


def make_patch(model_path: Path, files: Files) -> bytes:
    path = model_path.resolve()
    edited = edited_source(path)
    folder = path.with_name(folder_name(path))
    # `git apply -R` leaves Python's caches behind, and they are in nobody's way.
    if folder.is_file() or any(p.is_file() and p.suffix != ".pyc" for p in folder.rglob("*")):
        raise SetupError(f"{folder} already exists, and the patch would add it. Remove or rename it first.")
    root = patch_root(path)
    parts = list(_file_diff(path.relative_to(root), path.read_bytes(), edited))
    for name, text in files.items():
        parts += _file_diff(folder.relative_to(root) / name, None, text.encode())
    return b"".join(parts)


def _file_diff(path: Path, old: bytes | None, new: bytes) -> Iterator[bytes]:
    before, after = _quoted("a", path), _quoted("b", path)
    yield b"diff --git %s %s\n" % (before, after)
    if old is None:
        yield b"new file mode 100644\n"
        before = b"/dev/null"
    # Only LF ends a line for git; bytes.splitlines would also split at CR.
    old_lines, new_lines = io.BytesIO(old or b"").readlines(), io.BytesIO(new).readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, before, after):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _quoted(side: str, path: Path) -> bytes:
    name = os.fsencode(f"{side}/{path.as_posix()}")
    plain = [byte for byte in name if 32 < byte < 127 and byte not in b'"\\']
    if len(plain) == len(name):
        return name
    return b'"%s"' % b"".join(b"%c" % byte if byte in plain else b"\\%03o" % byte for byte in name)
