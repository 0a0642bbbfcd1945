"""Moves and casts a model and its inputs, as a user would with `.to(device, dtype)`."""

import copy
import dataclasses
import re
from typing import Any

import torch
from torch.utils._pytree import tree_map

from autokernel.core.errors import SetupError
from autokernel.core.profile import Placement

_DTYPES = {
    **{name: name for name in ("float32", "float16", "bfloat16")},
    **{"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"},
}


def resolve(wanted: Placement) -> Placement:
    """`wanted` with torch's names and without "auto". A numbered GPU becomes this process's current one."""
    if wanted.dtype is not None and wanted.dtype not in _DTYPES:
        raise SetupError(f"--dtype {wanted.dtype} is unknown. Use one of: {', '.join(_DTYPES)}.")
    device = wanted.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", device):
        raise SetupError(f"--device {device} is unknown. Use auto, cpu, cuda or cuda:N.")
    if device != "cpu":
        _select_gpu(device)
    dtype, for_gpu = _DTYPES.get(wanted.dtype or ""), wanted.for_gpu or device != "cpu"
    return Placement(device=device, dtype=dtype, for_gpu=for_gpu, dynamic=wanted.dynamic)


def _select_gpu(device: str) -> None:
    if not torch.cuda.is_available():
        fix = (
            "Check that nvidia-smi lists one and that CUDA_VISIBLE_DEVICES does not hide it"
            if torch.backends.cuda.is_built()
            else "This torch is built for the CPU only. Install a CUDA build"
        )
        raise SetupError(
            f"The device is {device}, but torch {torch.__version__} finds no GPU. {fix}, or use --device cpu."
        )
    if index := device.partition(":")[2]:
        if int(index) >= (count := torch.cuda.device_count()):
            raise SetupError(
                f"There is no {device}: the last GPU is cuda:{count - 1}. Give --device one of those."
            )
        torch.cuda.set_device(int(index))


def placed_model(model: torch.nn.Module, placement: Placement) -> torch.nn.Module:
    cast = {"dtype": getattr(torch, placement.dtype)} if placement.dtype else {}
    model.to(device=placement.device, **cast)
    return model


def placed_inputs(inputs: Any, placement: Placement) -> Any:
    """Integers and masks keep their dtype, and a tensor that is passed twice stays one tensor."""
    dtype = getattr(torch, placement.dtype) if placement.dtype else None
    moved: dict[int, torch.Tensor] = {}

    def place(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in moved:
                moved[id(value)] = value.to(placement.device, dtype if value.is_floating_point() else None)
            return moved[id(value)]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, tree_map(place, getattr(value, field.name)))
        return value

    return tree_map(place, inputs)
