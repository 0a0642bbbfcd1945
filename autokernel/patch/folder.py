"""The folder of kernels that a patch adds beside the model file."""

import re
import tempfile
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.profile import Profile
from autokernel.core.race import tell_memory
from autokernel.core.record import digest
from autokernel.patch.render import render

Files = Mapping[str, str]  # path inside the folder -> text

SUBSTITUTES = "substitutes.py"  # in place of the graphs, where kernels replace a function or the whole model
_RUNTIME = Path(__file__).parent.parent / "runtime"


def folder_name(model_path: Path) -> str:
    """An ASCII identifier, so that it can be imported, and named in a file of any encoding."""
    stem = model_path.resolve().stem
    letters = "".join(c for c in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(c))
    name = re.sub(r"\W+", "_", letters, flags=re.ASCII).strip("_")
    if not letters.isascii():  # what was dropped may be all that tells two files apart
        name = f"{name}_{digest(stem)[:6]}".lstrip("_")
    return f"{name}_kernels" if name[:1].isalpha() else f"model_{name}_kernels"


def runtime_files() -> dict[str, str]:
    return {
        path.relative_to(_RUNTIME.parent).as_posix(): path.read_text(encoding="utf-8")
        for path in sorted(_RUNTIME.rglob("*"))
        if path.suffix in (".py", ".h", ".cpp", ".cuh", ".cu")
    }


def graphs_with_kernels(kernel_files: Files) -> list[str]:
    return sorted(found[1] for path in kernel_files if (found := re.fullmatch(r"graph_(\w+)\.py", path)))


def folder_files(
    model_path: Path,
    profile: Profile,
    kernel_files: Files,
    plain_graphs: Sequence[str] = (),
    extra_bytes: Mapping[str, int] | None = None,
) -> dict[str, str]:
    """`plain_graphs` are the model's graphs that have no kernels. `extra_bytes` is from the race."""
    values = {
        "model_name": model_path.name,
        "folder": folder_name(model_path),
        "hardware": profile.hardware,
        "dtype": profile.placement.dtype,
        "dynamic": profile.placement.dynamic,
        "signatures": profile.signatures or [profile.signature],
        "entry_modules": profile.entry_modules,
        "graphs": graphs_with_kernels(kernel_files),
        "substitutes": SUBSTITUTES in kernel_files,
        "plain_graphs": sorted(plain_graphs),
        "extra_memory": extra_bytes and tell_memory(extra_bytes),
        "needs_nvcc": any("cuda_source=" in text for text in kernel_files.values()),
    }
    own = {name: render(name, **values) for name in ("README.md", "__init__.py", "load.py", "build.py")}
    return {**own, **kernel_files, **runtime_files()}


def write_folder(files: Files, target: Path) -> None:
    """Writes all of it or nothing, and never over existing files."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SetupError(f"{target} already exists. Remove it, or name another folder.")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        staged = Path(scratch, "folder")
        for name, text in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(text.encode())
        staged.replace(target)
