"""Runs a reference in fp64, even where its code names another precision."""

from collections.abc import Collection
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from autokernel.runtime.tf32 import tf32_allowed

_MATMULS = (
    *("mm", "addmm", "bmm", "baddbmm"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_efficient_attention"),
)
STEPS = {"round", "floor", "ceil", "trunc"}
UNORDERED_TIES = {"topk", "sort", "kthvalue", "median", "mode"}  # PyTorch promises no order among equals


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


class ShakenMode(Float64Mode):
    """As Float64Mode, but with rounding errors like fp32's. Each `number` gives other ones.

    An operator that rounds to integers or ranks sees its operand moved by up to `step`, relatively.
    """

    def __init__(self, number: int, step: float) -> None:
        super().__init__()
        self._grid, self._step = 1.1 + 0.093 * number, -step if number % 2 else step
        self._random = torch.Generator().manual_seed(number // 2)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in STEPS | UNORDERED_TIES and args[0].is_floating_point():
            factors = (
                1.0 if name in STEPS else torch.rand(args[0].shape, generator=self._random).to(args[0].device)
            )
            args = (args[0] + args[0].double().nan_to_num() * self._step * factors, *args[1:])
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return result if func.is_view or func._schema.is_mutable else tree_map(self._rounded, result)

    def _rounded(self, value: Any) -> Any:
        """To a stretched copy of fp32's grid. So equal values stay equal; and exact ones stay as they are."""
        if not torch.is_tensor(value) or not value.is_floating_point() or value.layout != torch.strided:
            return value
        rounded = (value / self._grid).float().double().mul_(self._grid)
        return value.where((value.float() == value) | rounded.isinf(), rounded)


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return value


def tf32_operators(device: torch.device) -> set[str]:
    """Those that the user's settings let the baseline run in TF32."""
    allowed = set(_MATMULS) if tf32_allowed().matmuls else set()
    if device.type == "cuda" and tf32_allowed().convolutions:
        allowed |= {"convolution", "convolution_backward"}
    return allowed


def _as_tf32(value: Any) -> Any:
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    return (value.view(torch.int64) & -(1 << 42)).view(torch.float64)
