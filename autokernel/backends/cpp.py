"""Watches calls into a candidate's compiled code. Only a worker may use this: it installs an audit hook."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from autokernel.runtime import native

Launched = Callable[[Path], None]
_TRITONS_OWN = ("__triton_launcher", "cuda_utils", "hip_utils")  # it builds these to launch its kernels
_INSTALLED = (sys.prefix, sys.base_prefix, "/usr/lib", "/lib")


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _library_at(address: int) -> Path:
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return Path(info.file.decode(errors="surrogateescape"))


def _is_own(file: object) -> bool:
    """Built for the candidate, as opposed to installed with Python or the system."""
    name = str(file)
    return (
        "/" in name
        and not name.startswith(_INSTALLED)
        and not {"site-packages", "dist-packages"} & {*name.split("/")}
    )


def _step_functions(steps: native.Table) -> Iterator[int]:
    """Walks the table as team.cpp does."""
    position = 0
    while steps[position]:
        yield steps[position]
        position += 3 + 3 * steps[position + 1] + 2 * steps[position + 2]


class Watcher:
    """Sees a program's kernel steps, ctypes calls, extension functions and operators from own libraries."""

    def __init__(self) -> None:
        self._ctypes_libraries: set[ctypes.CDLL] = set()
        self._extensions: dict[str, Path] = {}
        self._watching: tuple[contextlib.ExitStack, Launched] | None = None
        sys.addaudithook(self._note_loading)

    @contextlib.contextmanager
    def watch(self, launched: Launched) -> Iterator[None]:
        """Calls `launched` with the library of each kernel that runs."""
        real_launch = native.launch

        def launch(steps: native.Table, *args: Any) -> None:
            real_launch(steps, *args)
            for function in _step_functions(steps):
                launched(_library_at(function))

        with contextlib.ExitStack() as stack:
            stack.enter_context(patch.object(native, "launch", launch))
            stack.enter_context(_watch_operators(launched))
            self._watching = stack, launched
            stack.callback(setattr, self, "_watching", None)
            for library in self._ctypes_libraries:
                self._count_calls(library)
            stack.callback(sys.setprofile, sys.getprofile())
            self._count_extension_calls()
            yield

    def _note_loading(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "ctypes.dlsym" and args[0] not in self._ctypes_libraries and _is_own(args[0]._name):
            self._ctypes_libraries.add(args[0])
            self._count_calls(args[0])
        elif event == "import" and args[1] and _is_own(args[1]) and args[0] not in _TRITONS_OWN:
            self._extensions[args[0]] = Path(args[1])
            self._count_extension_calls()

    def _count_extension_calls(self) -> None:
        """Only where there are any: a profile function halves the speed of a compiler that is in Python."""
        if self._watching is None or not self._extensions:
            return
        launched = self._watching[1]

        def profile(_frame: FrameType, event: str, function: Any) -> None:
            if event == "c_return" and (library := self._extensions.get(function.__module__)):
                launched(library)

        sys.setprofile(profile)

    def _count_calls(self, library: ctypes.CDLL) -> None:
        if self._watching is None:
            return
        stack, launched = self._watching
        real_call = library._FuncPtr.__call__

        def call(function: Any, *args: Any) -> Any:
            result = real_call(function, *args)
            if sys._getframe(1).f_globals is not vars(native):  # the runtime's own calls are not kernels
                launched(Path(library._name))
            return result

        stack.enter_context(patch.object(library._FuncPtr, "__call__", call))


def _watch_operators(launched: Launched) -> contextlib.AbstractContextManager[object]:
    """Operators that were registered from C++, by a library that `torch.ops.load_library` loaded."""
    libraries = [Path(file) for file in torch.ops.loaded_libraries if _is_own(file)]
    real_calls = {kind: kind.__call__ for kind in (torch._ops.OpOverloadPacket, torch._ops.OpOverload)}
    stack = contextlib.ExitStack()
    for kind, real_call in real_calls.items() if libraries else ():

        def call(operator: Any, /, *args: Any, _real_call: Any = real_call, **kwargs: Any) -> Any:
            if not str(operator).startswith(("aten.", "prims.", "mkldnn.", "mkl.")):
                launched(libraries[0])
            return _real_call(operator, *args, **kwargs)

        stack.enter_context(patch.object(kind, "__call__", call))
    return stack
