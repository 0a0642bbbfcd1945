"""Writes the patch in git's format, byte for byte, whatever the model file's encoding."""

import difflib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.patch.edit import edited_source, is_patched
from autokernel.patch.folder import SUBSTITUTES, Files, folder_name

# What an older patch may have that a new one lacks. Any other file in its folder is the user's.
_GENERATED = re.compile(rf"(graph_\w+|kernels/\w+)\.py|{re.escape(SUBSTITUTES)}|runtime/.+")


def patch_root(model_path: Path) -> Path:
    """Where to run `git apply`: the root of the model's repository, or else the model's folder."""
    path = model_path.resolve()
    return next((folder for folder in path.parents if (folder / ".git").exists()), path.parent)


def make_patch(model_path: Path, files: Files) -> bytes:
    """For a file that is already patched, it turns the old kernel folder into the new one."""
    path = model_path.resolve()
    edited = edited_source(path)
    folder, root = path.with_name(folder_name(path)), patch_root(path)
    present = _files_in(folder)
    if folder.is_file() or (present and not (is_patched(path) and "load.py" in present)):
        raise SetupError(f"{folder} already exists, and the patch would add it. Remove or rename it first.")
    parts = list(_file_diff(path.relative_to(root), path.read_bytes(), edited))
    for name in dict.fromkeys([*files, *filter(_GENERATED.fullmatch, present)]):
        old = (folder / name).read_bytes() if name in present else None
        new = files[name].encode() if name in files else None
        parts += _file_diff(folder.relative_to(root) / name, old, new)
    if not parts:
        raise SetupError(f"{path} already has exactly this patch, so there is nothing to apply.")
    return b"".join(parts)


def _files_in(folder: Path) -> list[str]:
    """`git apply -R` leaves behind what Python cached and what was built ahead. That is in nobody's way."""
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return [path.as_posix() for path in paths if path.suffix != ".pyc" and path.parts[0] != "built"]


def _file_diff(path: Path, old: bytes | None, new: bytes | None) -> Iterator[bytes]:
    if old == new:
        return
    before, after = _quoted("a", path), _quoted("b", path)
    yield b"diff --git %s %s\n" % (before, after)
    if old is None:
        yield b"new file mode 100644\n"
        before = b"/dev/null"
    if new is None:
        yield b"deleted file mode 100644\n"
        after = b"/dev/null"
    # Only LF ends a line for git; bytes.splitlines would also split at CR.
    old_lines, new_lines = io.BytesIO(old or b"").readlines(), io.BytesIO(new or b"").readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, before, after):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _quoted(side: str, path: Path) -> bytes:
    name = os.fsencode(f"{side}/{path.as_posix()}")
    plain = [byte for byte in name if 32 < byte < 127 and byte not in b'"\\']
    if len(plain) == len(name):
        return name
    return b'"%s"' % b"".join(b"%c" % byte if byte in plain else b"\\%03o" % byte for byte in name)
