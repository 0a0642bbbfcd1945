"""Builds a patch's kernels ahead of time, into its folder. That takes no model, no weights and no GPU."""

import argparse
import importlib
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

from . import build, cuda_build, native
from .build import BUILT_AHEAD, BuildError
from .module import ProgramModule
from .program import Launch, Program
from .triton_build import build_triton_ahead

_FOLDER = BUILT_AHEAD.parent


def main(package: str, vector_isa: str, gpu: str | None) -> int:
    parser = argparse.ArgumentParser(f"python -m {package}.build", description=__doc__)
    parser.add_argument(
        "--native", action="store_true", help="tune for this processor; the result is used on no other kind"
    )
    # Beside a GPU there may be any processor.
    chip = build.NATIVE if parser.parse_args().native else build.portable_flag(None if gpu else vector_isa)
    try:
        return _Builder(package, chip, gpu).build_all()
    except (BuildError, ImportError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


class _NeedsCompilerError(Exception):
    """A Triton kernel can be built only where it runs."""


class _Builder:
    def __init__(self, package: str, chip: str, gpu: str | None) -> None:
        self._package, self._chip, self._gpu = package, chip, gpu
        self._built: set[Path] = set()

    def build_all(self) -> int:
        self._cpp(native.team_source())
        kernels = sorted(set(_FOLDER.glob("kernels/*.py")) - {_FOLDER / "kernels/__init__.py"})
        left = 0
        for path in kernels:
            try:
                self._kernel(path)
            except _NeedsCompilerError as error:
                left += 1
                print(
                    f"Not built: {path.name}, since {error}. Triton needs a C compiler and a cache to run it."
                )
        if any(_mentions(path, r"^@through_\w*inductor") for path in _FOLDER.glob("graph_*.py")):
            print("Note: some steps go through Inductor. Where that cannot build, they run through ATen.")
        for stale in set(BUILT_AHEAD.iterdir()) - self._built:
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        (BUILT_AHEAD / ".gitignore").write_text("*\n")
        chips = " and ".join(filter(None, (self._chip, self._gpu)))
        print(f"Built {len(self._built)} libraries for {chips} in {BUILT_AHEAD}")
        return 1 if left else 0

    def _kernel(self, path: Path) -> None:
        with mock.patch.object(build, "build", self._cpp):  # a kernel may call it on import
            module = importlib.import_module(f"{self._package}.kernels.{path.stem}")
        for value in vars(module).values():
            if isinstance(program := getattr(value, "program", value), Program):
                self._program(program)
        kind = getattr(module, "ModelNew", None)
        if not (isinstance(kind, type) and issubclass(kind, ProgramModule)):
            if _mentions(path, r"^\s*(import|from) triton\b"):
                raise _NeedsCompilerError("it declares no program")
            print(f"Note: {path.name} declares no program. Only what it builds on import was built.")

    def _program(self, program: Program) -> None:
        if program.source:
            self._cpp(program.source)
        if not self._gpu:
            return
        if program.cuda_source:
            self._built.add(cuda_build.build_cuda_ahead(program.cuda_source, self._gpu))
        for step in (step for step in (*program.prepare, *program.steps) if isinstance(step, Launch)):
            dtypes = [program.buffers[name].dtype for name in (*step.reads, *step.writes)]
            try:
                self._built.add(build_triton_ahead(step, dtypes, self._gpu))
            except BuildError as error:
                raise _NeedsCompilerError(error) from None

    def _cpp(self, source: str) -> Path:
        library = build.build_into(BUILT_AHEAD, source, self._chip)
        self._built.add(library)
        return library


def _mentions(path: Path, pattern: str) -> bool:
    return bool(re.search(pattern, path.read_text(encoding="utf-8"), re.MULTILINE))
