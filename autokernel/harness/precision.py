"""Runs a reference in fp64, even where its code names another precision."""

from collections.abc import Collection
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_MATMULS = (
    *("mm", "addmm", "bmm", "baddbmm"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_efficient_attention"),
)


class LightDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes seconds


class Float64Mode(LightDispatchMode):
    """Every floating-point tensor and dtype that an operator takes or gives becomes float64.

    The operators named in `tf32` read their operands as tensor cores do, with ten bits of mantissa.
    """

    def __init__(self, tf32: Collection[str] = ()) -> None:
        super().__init__()
        self._tf32 = tf32

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(widened, (args, kwargs or {}))
        if func.overloadpacket.__name__ in self._tf32:
            args = tree_map(_as_tf32, args)
        return tree_map(widened, func(*args, **kwargs))


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return value


def tf32_operators(device: torch.device) -> set[str]:
    """Those that the user's settings let the baseline run in TF32."""
    allowed = set(_MATMULS) if torch.backends.cuda.matmul.fp32_precision == "tf32" else set()
    if device.type == "cuda" and torch.backends.cudnn.conv.fp32_precision == "tf32":  # PyTorch's default
        allowed |= {"convolution", "convolution_backward"}
    return allowed


def _as_tf32(value: Any) -> Any:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    return (value.view(torch.int64) & -(1 << 42)).view(torch.float64)
