"""Writes out exactly the files on which a result was measured."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.race import ModelVerdict, RaceResult
from autokernel.core.record import Record
from autokernel.patch.diff import make_patch, patch_root
from autokernel.patch.folder import Files, write_folder
from autokernel.pipeline.identity import require_same_sources
from autokernel.pipeline.outcome import outcome, tell_verdict
from autokernel.pipeline.session import Session, read_session
from autokernel.pipeline.traces import trace_lines


class Export(Record):
    outcome: str
    race: RaceResult | None = None
    written: Path | None = None  # None unless the result won
    next_step: str = ""


def export(path: Path | None, *, patch: Path | None, into: Path | None) -> Export:
    with read_session(path) as session:
        require_same_sources(session)
        if session.result is None:
            return Export(outcome=outcome(session))
        return write_if_won(
            session, session.result.verdict, session.load_files(session.result.files), patch, into
        )


def write_if_won(
    session: Session, verdict: ModelVerdict, files: Files, patch: Path | None, into: Path | None
) -> Export:
    race, model_path, told = verdict.race, session.settings.model_path, tell_verdict(verdict)
    if not (verdict.accepted and race and race.won):
        return Export(outcome=told, race=race)
    if into:
        write_folder(files, into)
        next_step = f"import {into.resolve().name} and call its apply(model); its README.md has the details"
    elif patch:
        write_export(patch, [make_patch(model_path, files)], b"diff", "--patch")
        root = patch_root(model_path)
        next_step = f"git apply {shlex.quote(str(patch.resolve()))}"
        if root != Path.cwd():
            next_step = f"cd {shlex.quote(str(root))} && {next_step}"
    return Export(outcome=told, race=race, written=into or patch, next_step=next_step)


def export_traces(path: Path | None, file: Path) -> Export:
    with read_session(path) as session:
        lines = [line.encode() for line in trace_lines(session)]
    if not lines:
        return Export(outcome="The session holds no reply of an LLM.")
    write_export(file, lines, b'{"candidate"', "--traces")
    return Export(outcome=f"Replies, with their prompts and rewards: {len(lines)}.", written=file)


def write_export(path: Path, pieces: Iterable[bytes], opening: bytes, flag: str) -> None:
    """Replaces only an older file of its kind, and leaves no half behind: git would apply that half."""
    if path.is_file() and path.read_bytes()[: len(opening)] not in (b"", opening):
        raise SetupError(f"{path} exists, and {flag} did not write it. Give {flag} another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.write_bytes(b"".join(pieces))
    except BaseException:
        if path.is_file():
            path.unlink()
        raise
