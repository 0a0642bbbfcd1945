"""Finds what a candidate gives to nvcc itself, or through torch's extensions. For workers only."""

import contextlib
import os
import re
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from autokernel.core.errors import SetupError
from autokernel.runtime.build import BuildError
from autokernel.runtime.cuda_build import Binary, find_nvcc, run_nvcc

_STAND_INS = Path(__file__).parent / "stand_ins"
# What a source may need in order to compile. Options for the host, the linker and the chip are left out.
_KEPT = re.compile(r"-(I|D|U|-?std=|-?expt-|-?extended-lambda|-?use_fast_math|-?maxrregcount=)")
_WITH_A_VALUE = ("-I", "-D", "-U", "-std", "--std", "-include", "-isystem")


class _Stop(BaseException):
    """Passes the candidate's own `except Exception`."""


class _Unbuilt:
    """In place of an extension module: its functions can be named, and not called."""

    def __getattr__(self, name: str) -> "_Unbuilt":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise _Stop


def compile_builds(run: Callable[[], object], target: str) -> list[Binary]:
    """Calls `run` as far as it gets without a GPU, and compiles for `target` each .cu file that it builds."""
    binaries: list[Binary] = []
    faults: list[Exception] = []
    start_process = subprocess.Popen.__init__

    def build(arguments: Sequence[str], folder: str | None) -> None:
        for source in (word for word in arguments if word.endswith(".cu")):
            try:
                with patch.object(subprocess.Popen, "__init__", start_process):
                    binaries.append(_compile(source, _options(arguments), target, folder))
            except (BuildError, SetupError) as fault:
                faults.append(fault)
                raise _Stop from None

    stopped_by = ""
    try:
        with _extensions(build), _commands(build):
            run()
    except _Stop:
        pass
    except Exception as error:  # most likely for want of a GPU
        stopped_by = f" ({type(error).__name__}: {error})"
    if faults:
        raise faults[0]
    if not binaries:
        raise SetupError(
            f"The candidate holds CUDA, but without a GPU it reached no build{stopped_by}. "
            "Check it on a machine with an NVIDIA GPU."
        )
    return binaries


@contextlib.contextmanager
def _extensions(build: Callable[[Sequence[str], str | None], None]) -> Iterator[None]:
    from torch.utils import cpp_extension

    real = cpp_extension._jit_compile  # where `load` and `load_inline` meet

    def jit_compile(name: str, sources: list[str], *settings: Any, **more: Any) -> object:
        if not any(str(source).endswith(".cu") for source in sources):
            return real(name, sources, *settings, **more)
        _, flags, _, _, includes = settings[:5]
        folders = [
            _STAND_INS,
            *(includes or ()),
            *cpp_extension.include_paths(),
            sysconfig.get_path("include"),
        ]
        ours = ["-std=c++20", f"-DTORCH_EXTENSION_NAME={name}", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        options = [*ours, *cpp_extension.COMMON_NVCC_FLAGS, *shlex.split(" ".join(flags or ()))]
        build([*map(str, sources), *options, *(f"-I{folder}" for folder in folders)], None)
        return _Unbuilt()

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, TORCH_EXTENSIONS_DIR=folder),
        patch.object(cpp_extension, "_jit_compile", jit_compile),
    ):
        yield


@contextlib.contextmanager
def _commands(build: Callable[[Sequence[str], str | None], None]) -> Iterator[None]:
    def intercepted(real: Callable[..., Any], command_at: int) -> Callable[..., Any]:
        def start(*arguments: Any, **settings: Any) -> Any:
            command = arguments[command_at] if len(arguments) > command_at else settings["args"]
            line = shlex.join(map(str, command)) if isinstance(command, list | tuple) else str(command)
            words = shlex.split(line) if re.match(r"""\s*('[^']*|"[^"]*|\S*)\bnvcc\b""", line) else []
            if any(word.endswith(".cu") for word in words):
                build(words[1:], settings.get("cwd"))
                raise _Stop
            return real(*arguments, **settings)

        return start

    with (
        patch.object(subprocess.Popen, "__init__", intercepted(subprocess.Popen.__init__, 1)),
        patch.object(os, "system", intercepted(os.system, 0)),
    ):
        yield


def _options(arguments: Sequence[str]) -> list[str]:
    return [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if _KEPT.match(word) or word in _WITH_A_VALUE or before in _WITH_A_VALUE
    ]


def _compile(source: str, options: Sequence[str], target: str, folder: str | None) -> Binary:
    try:
        find_nvcc()
    except BuildError as error:
        raise SetupError(f"The candidate's CUDA cannot be compiled here: {error}") from None
    try:
        return run_nvcc(source, options, target, folder)
    except BuildError as error:
        report = str(error)
        in_its_source = re.search(rf"{re.escape(Path(source).name)}\(\d+\): error|ptxas.*error", report)
        if in_its_source and "stand-in header" not in report:
            raise
        raise SetupError(
            f"This machine's toolkit cannot compile the candidate, which may still be right. {report}\n"
            "Check it on a machine with an NVIDIA GPU and the whole CUDA toolkit."
        ) from None
