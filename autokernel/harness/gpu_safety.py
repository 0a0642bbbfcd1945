"""Keeps the harness's odd cases from costing the reference its GPU. A fault there ends the whole context."""

from collections.abc import Collection
from typing import Any

import torch

from autokernel.harness.precision import LightDispatchMode

# On a value that they refuse, these raise on a CPU and assert on a GPU.
_ASSERTING = (
    *("index", "gather", "scatter", "embedding", "take", "put", "searchsorted", "repeat_interleave"),
    *("nll_loss", "binary_cross_entropy", "multi_margin_loss", "multilabel_margin_loss", "max_unpool"),
    *("bincount", "assert"),
)


def may_assert(operators: Collection[str]) -> bool:
    return any(name.lstrip("_").startswith(_ASSERTING) for name in operators)


class AlignedAttention(LightDispatchMode):
    """PyTorch's fused attention loads 16 bytes at a time, and does not check where its operands start."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "scaled_dot_product" in func.__name__:
            args = [
                each.clone(memory_format=torch.contiguous_format) if _is_skewed(each) else each
                for each in args
            ]
        return func(*args, **(kwargs or {}))


def _is_skewed(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.dim() != 4:
        return False
    steps = [value.data_ptr(), *(stride * value.itemsize for stride in value.stride()[:-1])]
    return value.stride(-1) == 1 and any(step % 16 for step in steps)
