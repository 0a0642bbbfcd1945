"""Compiles CUDA C++ for one architecture, once per content. Device code only: no host stub, no linking."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .build import BUILT_AHEAD, INCLUDE, BuildError, cache_folder

FLAGS = ("-std=c++17", "-O3", "--expt-relaxed-constexpr")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")


@dataclass(frozen=True)
class Binary:
    """What nvcc made of one source."""

    architecture: str
    cubin: bytes
    ptx: str
    report: str  # of ptxas -v

    @property
    def kernels(self) -> dict[str, str]:
        return kernel_parameters(self.ptx)

    def check_signature(self, kernel: str, arguments: int) -> None:
        """The driver reads as many arguments as the kernel declares, whatever it was given."""
        entries = self.kernels
        if kernel not in entries:
            raise BuildError(
                f'the CUDA source has no extern "C" __global__ void {kernel}(...). '
                f"Its kernels are: {', '.join(entries) or 'none'}"
            )
        types = re.findall(r"\.param\s+(?:\.align\s+\d+\s+)?\.(\w+)", entries[kernel])
        if len(types) != arguments or not {"u64", "s64", "b64"}.issuperset(types):
            raise BuildError(
                f"{kernel} declares the parameters ({', '.join(types)}), but its CudaLaunch passes "
                f"{arguments}: a pointer for each of reads and writes, then a long long for each of sizes"
            )


def kernel_parameters(ptx: str) -> dict[str, str]:
    return dict(_ENTRY.findall(ptx))


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    for name in [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]:
        if path := shutil.which(name):
            return path
    places = f"CUDA_HOME ({home})" if home else "PATH or /usr/local/cuda"
    raise BuildError(f"no nvcc found in {places}. Install the CUDA toolkit, or set CUDA_HOME to it.")


@functools.cache
def build_cuda(source: str, architecture: str) -> Binary:
    """`architecture` is such as sm_90."""
    entry = BUILT_AHEAD / _entry_name(source, architecture)
    if not _is_whole(entry):
        entry = cache_folder() / _entry_name(source, architecture, _version(find_nvcc()))
        _compile(source, architecture, entry)
    ptx, report = ((entry / name).read_text(encoding="utf-8") for name in ("kernel.ptx", "report.txt"))
    return Binary(architecture, (entry / "kernel.cubin").read_bytes(), ptx, report)


def build_cuda_ahead(source: str, architecture: str) -> Path:
    """Its name leaves out nvcc's version, which cannot be asked for where it runs."""
    entry = BUILT_AHEAD / _entry_name(source, architecture)
    _compile(source, architecture, entry)
    return entry


def run_nvcc(source: str, options: Sequence[str], architecture: str, folder: str | None) -> Binary:
    """Compiles the file `source`. It and the paths in `options` may be relative to `folder`."""
    number = int(architecture.removeprefix("sm_"))
    # From Hopper on, a chip's own instructions, such as wgmma, need the suffix.
    chip = f"{number}a" if number >= 90 else number
    with tempfile.TemporaryDirectory() as kept:
        cubin = Path(kept, "kernel.cubin")
        command = [find_nvcc(), "-cubin", "-Xptxas=-v", f"-gencode=arch=compute_{chip},code=sm_{chip}"]
        command += [*options, "-keep", "-keep-dir", kept, "-o", str(cubin), source]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        report = run.stdout + run.stderr
        if run.returncode != 0:
            # Warnings must not crowd out the first error.
            start = report.rfind("\n", 0, max(0, report.find("error") - 1000)) + 1
            raise BuildError(f"nvcc failed for {architecture}:\n{report[start : start + 4000]}")
        ptx = next(Path(kept).glob("*.ptx")).read_text(encoding="utf-8", errors="replace")
        return Binary(architecture, cubin.read_bytes(), ptx, report)


def _compile(source: str, architecture: str, entry: Path) -> None:
    if _is_whole(entry):
        return
    entry.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        # nvcc passes its arguments through a shell and splits them at commas, so it sees no path of ours.
        Path(folder, "include").symlink_to(INCLUDE.resolve())
        binary = run_nvcc("kernel.cu", [*FLAGS, "-Iinclude"], architecture, folder)
        files = {"report.txt": binary.report.encode(), "kernel.ptx": binary.ptx.encode()}
        for name, content in (
            *files.items(),
            ("kernel.cubin", binary.cubin),
        ):  # the last marks the entry as whole
            Path(folder, name).write_bytes(content)
            Path(folder, name).replace(entry / name)


def _is_whole(entry: Path) -> bool:
    return (entry / "kernel.cubin").exists()


def _entry_name(source: str, architecture: str, nvcc_version: str = "") -> str:
    inputs = [nvcc_version, *FLAGS, *_headers(), architecture, source]
    return hashlib.sha256("\n".join(inputs).encode()).hexdigest()[:24] + f"-{architecture}"


@functools.cache
def _version(nvcc: str) -> str:
    return subprocess.run([nvcc, "--version"], capture_output=True, text=True, errors="replace").stdout


@functools.cache
def _headers() -> list[str]:
    return [path.read_text(encoding="utf-8") for path in sorted(INCLUDE.rglob("*.cuh"))]
