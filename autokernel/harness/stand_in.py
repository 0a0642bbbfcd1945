"""Lets a Triton candidate that asks for "cuda" run on the CPU, in the interpreter. For workers only."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map


class _CpuAsGpu(TorchFunctionMode):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda:
            caller = sys._getframe(1).f_code.co_filename
            return Path(caller).parent == self._folder  # torch and the harness hear the truth
        args, kwargs = tree_map(_on_cpu, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).split(":")[0] == "cuda" else value


def pretend_to_be_a_gpu(candidate_folder: Path) -> None:
    """Lasts as long as the process."""
    _CpuAsGpu(candidate_folder).__enter__()
    vars(torch.cuda).update(synchronize=lambda *_: None, device=contextlib.nullcontext)
