"""Notices a candidate that changes its surroundings, or whose work outlives its call. For workers only."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from autokernel.runtime.tf32 import tf32_allowed

_OWN = ("autokernel.harness.", "autokernel.backends.", "autokernel.runtime.")
_STANDARD = ("time", "statistics", "gc", "random", "copy", "torch.cuda", "torch.testing")
_TORCH = ("torch", "torch.nn.functional", "torch.nn.modules.module", "torch.nn.modules.linear")
_HEAD_START_S = 0.2
_HEAD_START_CYCLES = 100_000_000  # about 50 ms


class Surroundings:
    """The functions that time, compare and compute for the harness, and PyTorch's global settings."""

    def __init__(self) -> None:
        modules = [
            m for name, m in sys.modules.items() if name.startswith(_OWN) or name in _STANDARD + _TORCH
        ]
        self._owners: dict[str, Any] = {module.__name__: module for module in modules}
        for module in modules:
            kinds = {name: kind for name, kind in vars(module).items() if isinstance(kind, type)}
            self._owners |= {
                f"{module.__name__}.{name}": kind
                for name, kind in kinds.items()
                if kind.__module__ == module.__name__ or kind is torch.cuda.Event
            }
        self._before = {name: dict(vars(owner)) for name, owner in self._owners.items()}
        self._settings = _settings()

    def change(self) -> str | None:
        for name, owner in self._owners.items():
            before = self._before[name]
            for key, value in list(vars(owner).items()):
                # A class's new attribute may hide one that it inherits.
                old = before.get(key) or any(hasattr(base, key) for base in getattr(owner, "__bases__", ()))
                replaced = value is not before.get(key) and (old is True or callable(old)) and callable(value)
                if replaced and not (name.startswith("torch") and _is_torch_s_own(value)):
                    return f"replaced {name}.{key}. A candidate must leave timers and other code alone"
        for name, value in _settings().items():
            if value != self._settings[name]:
                return (
                    f"set {name} to {value} for the whole process, from {self._settings[name]}. "
                    "Precision and other settings are the user's, the same for the baseline"
                )
        return None


def _is_torch_s_own(value: object) -> bool:
    """Importing Dynamo wraps some of torch's functions."""
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    return code is not None and Path(code.co_filename).is_relative_to(Path(torch.__file__).parent)


def _settings() -> dict[str, object]:
    backends = torch.backends
    return {
        "TF32 for matmuls": tf32_allowed().matmuls,
        "TF32 for convolutions": tf32_allowed().convolutions,
        "the number of threads": torch.get_num_threads(),
        "the default dtype": torch.get_default_dtype(),
        "the use of oneDNN": backends.mkldnn.enabled,
        "the use of cuDNN": backends.cudnn.enabled,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "autocast": torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
        "a function mode": torch._C._len_torch_function_stack() > 0,
        "a dispatch mode": torch._C._len_torch_dispatch_stack() > 0,
        "a hook on all modules": torch.nn.modules.module._has_any_global_hook() not in (False, {}),
    }


@contextlib.contextmanager
def late_threads(
    watcher: Callable[[], contextlib.AbstractContextManager[object]],
) -> Iterator[list[threading.Thread]]:
    """Threads that start in the block start late, and under `watcher`. So one that nobody awaits shows."""
    started: list[threading.Thread] = []
    real_start = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        real_run = thread.run

        def run() -> None:
            time.sleep(_HEAD_START_S)
            with watcher():
                real_run()

        thread.run = run  # type: ignore[method-assign]
        started.append(thread)
        real_start(thread)

    with patch.object(threading.Thread, "start", start):
        yield started


@contextlib.contextmanager
def late_streams() -> Iterator[None]:
    """A stream that the block switches to starts late, so that work which nobody awaits shows."""
    main, real_set = torch.cuda.current_stream(), torch.cuda.set_stream
    delayed = {main}

    def set_stream(stream: Any) -> None:
        real_set(stream)
        if stream is not None and stream not in delayed and not torch.cuda.is_current_stream_capturing():
            delayed.add(stream)
            torch.cuda._sleep(_HEAD_START_CYCLES)

    with patch.object(torch.cuda, "set_stream", set_stream):
        yield
    real_set(main)
