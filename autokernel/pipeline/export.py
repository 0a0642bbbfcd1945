"""Writes out exactly the files on which a session's result was measured."""

import shlex
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.race import RaceResult
from autokernel.core.record import Record
from autokernel.patch.diff import make_patch, patch_root
from autokernel.patch.folder import write_folder
from autokernel.pipeline.identity import patch_is_applied, require_same_sources
from autokernel.pipeline.outcome import outcome
from autokernel.pipeline.session import read_session


class Export(Record):
    outcome: str
    race: RaceResult | None
    written: Path | None = None  # None unless the result won
    next_step: str = ""


def export(path: Path | None, *, patch: Path | None, into: Path | None) -> Export:
    if (patch is None) == (into is None):
        raise SetupError("Give either --patch FILE or --into FOLDER.")
    with read_session(path) as session:
        if not (into and patch_is_applied(session)):
            require_same_sources(session)
        result, model_path, told = session.result, session.settings.model_path, outcome(session)
        race = result.verdict.race if result else None
        if not (result and result.verdict.accepted and race and race.won):
            return Export(outcome=told, race=race)
        files = session.load_files(result.files)
    if into:
        write_folder(files, into)
        next_step = f"import {into.resolve().name} and call its apply(model); its README.md has the details"
    elif patch:
        _write_whole(patch, make_patch(model_path, files))
        root = patch_root(model_path)
        next_step = f"git apply {shlex.quote(str(patch.resolve()))}"
        if root != Path.cwd():
            next_step = f"cd {shlex.quote(str(root))} && {next_step}"
    return Export(outcome=told, race=race, written=into or patch, next_step=next_step)


def _write_whole(path: Path, patch: bytes) -> None:
    """Replaces only an older patch, and leaves no half of one behind: git would apply that half."""
    if path.is_file() and path.read_bytes()[:4] not in (b"", b"diff"):
        raise SetupError(f"{path} exists and is not a patch. Give --patch another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.write_bytes(patch)
    except BaseException:
        if path.is_file():
            path.unlink()
        raise
