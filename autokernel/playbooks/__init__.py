"""What a coder is told about each back end: its contract, and the moves that apply. Imports no torch."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend
from autokernel.playbooks.entry import Entry, Tier, read_entries
from autokernel.playbooks.operators import operators_in

__all__ = ["Entry", "contract", "entries", "headers", "retrieve"]

_FOLDER = Path(__file__).parent
_INCLUDE = _FOLDER.parent / "runtime" / "include"
_FOR_CONVOLUTIONS = {"convolution", "depthwise", "lines", "planes", "window", "winograd"}
_HEADERS = {"cpp": "*.h", "cuda": "*.cuh"}


def contract(backend: Backend) -> str:
    """The candidate format, and the building blocks of `backend`, as Markdown."""
    return "\n".join((_FOLDER / f"{name}.md").read_text(encoding="utf-8") for name in ("candidate", backend))


def headers(backend: Backend, problem: str | None = None) -> dict[str, str]:
    """The source of the building blocks, by the name under which each is included.

    Those for convolutions are long, and are left out for a `problem` that has none.
    """
    files = sorted(_INCLUDE.rglob(_HEADERS[backend])) if backend in _HEADERS else []
    if problem is not None and "conv" not in problem.lower():
        files = [file for file in files if file.stem not in _FOR_CONVOLUTIONS]
    return {file.relative_to(_INCLUDE).as_posix(): file.read_text(encoding="utf-8") for file in files}


def entries(backend: Backend, folders: Sequence[Path] = ()) -> tuple[Entry, ...]:
    """The user's entries, then ours tier by tier. Raises SetupError for a bad folder or file."""
    found = [entry for folder in folders for entry in _own_entries(folder)]
    for tier in get_args(Tier):
        if (file := _FOLDER / backend / f"{tier}.md").exists():
            found += read_entries(file, backend, own=False)
    found = [entry for entry in found if not entry.backends or backend in entry.backends]
    if repeated := [name for name, count in Counter(entry.id for entry in found).items() if count > 1]:
        raise SetupError(
            f"Two playbook entries are called {repeated[0]}. Rename one heading, file or folder."
        )
    return tuple(found)


def retrieve(
    backend: Backend,
    folders: Sequence[Path] = (),
    *,
    hardware: str,
    problem: str,
    bottlenecks: Sequence[str] = (),
    intention: str | None = None,
) -> list[Entry]:
    """The entries that apply to this hardware and to the problem's source, the most telling first."""
    operators, hardware = operators_in(problem), hardware.lower()

    def applies(entry: Entry) -> bool:
        on_hardware = not entry.hardware or any(word in hardware for word in entry.hardware)
        return on_hardware and (not entry.operators or not operators.isdisjoint(entry.operators))

    def rank(entry: Entry) -> tuple[bool, bool, int]:
        intended = intention is not None and (entry.move in intention or entry.id in intention.split())
        tags = {*entry.bottlenecks, entry.concern}
        # An entry about this one operator says more than one about many.
        specific = 3 if entry.tier == "operators" else bool(entry.operators)
        return intended, entry.own, specific + bool(entry.hardware) + 2 * (not tags.isdisjoint(bottlenecks))

    return sorted(filter(applies, entries(backend, folders)), key=rank, reverse=True)


def _own_entries(folder: Path) -> list[Entry]:
    if not folder.is_dir():
        raise SetupError(f"The playbook folder {folder} is not a folder. Give one that holds .md files.")
    files = [
        file
        for file in sorted(folder.rglob("*.[mM][dD]"))
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    if not files:
        raise SetupError(f"The playbook folder {folder} holds no .md file.")
    names = (f"{folder.name}/{file.relative_to(folder).with_suffix('').as_posix()}" for file in files)
    return [e for file, name in zip(files, names, strict=True) for e in read_entries(file, name, own=True)]
