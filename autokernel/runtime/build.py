"""Compiles C++ for this processor, once per content."""

import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

INCLUDE = Path(__file__).parent / "include"
BUILT_AHEAD = Path(__file__).parent.parent / "built"  # in a patch's folder
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_X86_LEVELS = {"AVX2": "x86-64-v3", "AVX512": "x86-64-v4"}
FLAGS = (
    "-std=c++17",
    "-O3",
    NATIVE,
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fopenmp-simd",
    "-fvisibility-inlines-hidden",
    "-fPIC",
    "-shared",
)


class BuildError(Exception):
    """There is no compiler, or it refused the source."""


def find_compiler() -> str:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "c++"]
    for name in names:
        if path := shutil.which(name):
            return path
    raise BuildError(
        f"no C++ compiler found (looked for {', '.join(names)}). Install g++ or clang++, or set CXX to one."
    )


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autokernel" / "build"


def portable_flag(vector_isa: str | None) -> str:
    """Builds for every processor that has this vector instruction set, as torch names it."""
    if platform.machine() != "x86_64":
        return "-march=armv8-a"
    return f"-march={_X86_LEVELS.get(vector_isa or '', 'x86-64')}"


def build(source: str) -> Path:
    """The shared library of `source`."""
    for chip in (NATIVE, portable_flag(torch.backends.cpu.get_cpu_capability()), portable_flag(None)):
        if (library := BUILT_AHEAD / _library_name(source, chip)).exists():
            return library
    return build_into(cache_folder(), source, NATIVE)


def build_into(cache: Path, source: str, chip: str) -> Path:
    """`chip` is NATIVE or a portable flag."""
    library = cache / _library_name(source, chip)
    if library.exists():
        return library
    compiler = find_compiler()
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        Path(folder, "kernel.cpp").write_text(source, encoding="utf-8")
        flags = [*_flags(chip), *_remarks(compiler), f"-I{INCLUDE}"]
        command = [compiler, *flags, "kernel.cpp", "-o", "kernel.so"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if run.returncode != 0:
            raise BuildError(f"{compiler} failed:\n{run.stderr[:4000]}")
        remarks = Path(folder, "remarks")
        said = run.stderr + (remarks.read_text(errors="replace") if remarks.exists() else "")
        remarks.write_text("\n".join(re.findall(r"(?m)^kernel\.cpp:.*", said)), encoding="utf-8")
        remarks.replace(library.with_suffix(".remarks"))
        Path(folder, "kernel.cpp").replace(library.with_suffix(".cpp"))
        Path(folder, "kernel.so").replace(library)
    return library


def _library_name(source: str, chip: str) -> str:
    return f"{hashlib.sha256((_build_inputs(chip) + source).encode()).hexdigest()[:24]}.so"


def _flags(chip: str) -> list[str]:
    return [chip if flag == NATIVE else flag for flag in FLAGS]


@functools.cache
def _remarks(compiler: str) -> tuple[str, ...]:
    """The flags that make it say which loops it vectorised. They do not change the code."""
    version = subprocess.run([compiler, "--version"], capture_output=True).stdout
    if b"clang" in version:
        return tuple(f"-Rpass{kind}=loop-vectorize" for kind in ("", "-missed", "-analysis"))
    return ("-fopt-info-vec-optimized-missed=remarks",) if b"Free Software Foundation" in version else ()


@functools.cache
def _build_inputs(chip: str) -> str:
    """All that shapes a library besides its source. Machines may share a cache, so the processor counts."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    headers = [path.read_text(encoding="utf-8") for path in sorted(INCLUDE.rglob("*.h"))]
    return "\n".join([features if chip == NATIVE else "", *_flags(chip), *headers])
