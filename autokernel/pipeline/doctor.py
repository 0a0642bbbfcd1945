"""Tries what a run needs on this machine, and names the fix for whatever is missing."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Literal

import platformdirs

from autokernel import backends
from autokernel.core.errors import SetupError
from autokernel.core.record import Record
from autokernel.executor.slot import inventory
from autokernel.pipeline.device_jobs import require_python_headers
from autokernel.profiling import counters
from autokernel.sandbox.command import run_contained
from autokernel.sandbox.level import containment
from autokernel.sandbox.worker import WorkerError
from autokernel.store.disk import require_room

_TRIAL_S = 120
_KEYS = {"ANTHROPIC_API_KEY": "anthropic", "OPENAI_API_KEY": "openai"}
_PIP = f"{sys.executable} -m pip install"


class Check(Record):
    name: str
    state: Literal["ok", "missing", "broken"]  # a run on the CPU works unless something is broken
    detail: str
    fix: str | None = None


class Checkup(Record):
    ok: bool
    containment: Literal["bubblewrap", "process"] | None
    checks: tuple[Check, ...]


class _LackError(SetupError):
    def __init__(self, detail: str, fix: str) -> None:
        super().__init__(detail)
        self.fix = fix


def examine_machine() -> Checkup:
    checks = (
        _try("torch", _torch, f"Run: {_PIP} torch", needed=True),
        _try("C++ compiler", _compiler, "Install g++ or clang++ with C++17, or set CXX to one.", needed=True),
        _try("Python headers", _headers, "On Debian and Ubuntu: apt install python3-dev", needed=True),
        _try(
            "disk", _disk, "Free some space, or set XDG_CACHE_HOME, XDG_STATE_HOME and TMPDIR.", needed=True
        ),
        _try(
            "workers", _workers, "Set AUTOKERNEL_CONTAINMENT=process to do without bubblewrap.", needed=True
        ),
        walls := _try("containment", _containment, "Set AUTOKERNEL_CONTAINMENT=auto."),
        _try("GPU", _gpu, "Check that nvidia-smi lists one."),
        _try("Triton", lambda: _package("triton"), f"For Triton kernels, run: {_PIP} triton"),
        _try("nvcc", _nvcc, "For CUDA kernels, install the CUDA toolkit, or set CUDA_HOME to it."),
        _try("ncu", _ncu, "The judge does without counters until then."),
        _try("LLM keys", _keys, f"For --llm, set {' or '.join(_KEYS)}. The built-in pair needs no key."),
        _try("Ray", lambda: _package("ray"), f"For --ray, run: {_PIP} 'ray[client]'"),
    )
    ok = all(check.state != "broken" for check in checks)
    level = "bubblewrap" if walls.state == "ok" else "process" if walls.detail.startswith("process") else None
    return Checkup.model_validate({"ok": ok, "containment": level, "checks": checks})


def _try(name: str, look: Callable[[], str], fix: str, *, needed: bool = False) -> Check:
    try:
        return Check(name=name, state="ok", detail=look())
    except (SetupError, OSError, ImportError, WorkerError) as error:
        detail = " ".join(str(error).split())[:400]
        fix = error.fix if isinstance(error, _LackError) else fix
        return Check(name=name, state="broken" if needed else "missing", detail=detail, fix=fix)


def _torch() -> str:
    import torch

    return f"{torch.__version__} on Python {sys.version.split()[0]}, {torch.get_num_threads()} threads"


def _compiler() -> str:
    from autokernel.runtime.build import FLAGS, INCLUDE, BuildError, find_compiler

    try:
        compiler = find_compiler()
    except BuildError as error:
        raise SetupError(str(error).partition(". ")[0]) from error
    with tempfile.TemporaryDirectory() as folder:  # past the cache, which may hold another compiler's work
        library = os.path.join(folder, "trial.so")
        _output(compiler, *FLAGS, f"-I{INCLUDE}", "-x", "c++", str(INCLUDE / "ak/vec.h"), "-o", library)
        if not os.path.isfile(library):
            raise SetupError(f"{compiler} wrote no library")
    return _output(compiler, "--version").partition("\n")[0]


def _headers() -> str:
    require_python_headers()
    return "Python.h is here, as torch.compile needs"


def _disk() -> str:
    state = platformdirs.user_state_path("autokernel")
    require_room(state)
    return f"{shutil.disk_usage(state).free / 2**30:.1f} GiB free for sessions in {state}"


def _workers() -> str:
    if (trial := run_contained([sys.executable, "-c", "pass"], timeout_s=_TRIAL_S)).returncode:
        raise SetupError(f"Python does not start in a worker: {trial.stderr}")
    return "a contained process starts"


def _containment() -> str:
    found = containment()
    if found.warning is None:
        return "bubblewrap: candidates get no keys, no network and no writes outside their folder"
    if "asks for it" in found.obstacle:
        fix = "Unset AUTOKERNEL_CONTAINMENT."
    elif shutil.which("bwrap"):
        fix = "Allow user namespaces for bwrap, or run autokernel in a container without network or keys."
    else:
        fix = "Install bubblewrap (on Debian and Ubuntu: apt install bubblewrap)."
    raise _LackError(f"process: {found.warning}", fix)


def _gpu() -> str:
    import torch

    if gpus := inventory(os.environ)[1:]:
        return ", ".join(f"{gpu.name} ({gpu.target})" for gpu in gpus)
    if not torch.backends.cuda.is_built():
        raise _LackError(
            "none: this torch is built for the CPU only", "For a GPU, install a CUDA build of torch."
        )
    raise _LackError(
        "torch finds none", "Check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES shows it."
    )


def _nvcc() -> str:
    from autokernel.runtime.cuda_build import find_nvcc

    backends.require("cuda")
    lines = _output(find_nvcc(), "--version").splitlines()
    return next((line for line in lines if "release" in line), find_nvcc())


def _ncu() -> str:
    if obstacle := counters.obstacle():
        raise SetupError(obstacle)
    return "Nsight Compute may read the GPU's counters"


def _keys() -> str:
    """Only the names of the variables."""
    present = sorted(
        name for name, value in os.environ.items() if name.endswith("_API_KEY") and value.strip()
    )
    if not present:
        raise SetupError("none is set")
    packages = {"genai_prices", *(_KEYS[name] for name in present if name in _KEYS)}
    if lacking := sorted(name for name in packages if importlib.util.find_spec(name) is None):
        fix = f"Run: {_PIP} {' '.join(lacking)}"
        raise _LackError(f"{', '.join(present)} set, but a client is not installed", fix)
    return f"{', '.join(present)} set, and not tried"


def _package(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise SetupError("not installed") from None


def _output(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SetupError(f"{command[0]} fails: {done.stderr.strip()[:300] or f'exit code {done.returncode}'}")
    return done.stdout
