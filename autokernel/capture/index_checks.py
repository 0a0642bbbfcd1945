"""Raises for an index out of range before a GPU meets it. There it would end the whole context."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class CheckedIndices(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for indices, least, length in _lookups(func.overloadpacket, args):
            if indices.numel() and not least <= indices.min() <= indices.max() < length:
                raise IndexError(f"an index is out of range for an axis of {length}")
        return func(*args, **(kwargs or {}))


def _lookups(operator: Any, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of indices, with its range."""
    if operator is aten.embedding:
        yield args[1], 0, len(args[0])
    elif operator in (aten.gather, aten.index_select, aten.index_copy_, aten.index_copy) and args[0].dim():
        yield args[2], 0, args[0].shape[args[1]]
    elif operator is aten.index:
        for indices, length in zip(args[1], args[0].shape, strict=False):
            if indices is not None and indices.dtype == torch.bool:
                return  # it stands for several axes
            if indices is not None:
                yield indices, -length, length
