"""Lets the graphs of one model, such as prefill and decode, hold one copy of what they prepare alike."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from . import memory

_SMALLEST_BYTES = 4096
_SAMPLES = 64
_held: "weakref.WeakValueDictionary[object, torch.Tensor]" = weakref.WeakValueDictionary()


def shared(prepared: dict[str, Any], weights: Iterable[torch.Tensor]) -> dict[str, Any]:
    """`prepared`, with each tensor replaced by one of the same bytes where another program holds one."""
    changeable = set(map(_storage, weights))
    own = {
        name: value
        for name, value in prepared.items()
        if isinstance(value, torch.Tensor) and _storage(value) not in changeable
    }
    twins = {}
    for name, tensor in own.items():
        twin = _held.get(_key(tensor)) if tensor.nbytes >= _SMALLEST_BYTES else None
        if twin is not None and torch.equal(_bytes(twin), _bytes(tensor)):
            twins[name] = twin
    # What lies in one block with a needless copy would keep that alive.
    blocks = {_storage(own.pop(name)) for name in twins}
    stranded = {name: tensor for name, tensor in own.items() if _storage(tensor) in blocks}
    places = memory.in_one_arena([memory.layout_of(tensor) for tensor in stranded.values()])
    for (name, tensor), place in zip(stranded.items(), places, strict=True):
        memory.block(place).copy_(memory.block(tensor))
        own[name] = place
    _held.update({_key(tensor): tensor for tensor in own.values() if tensor.nbytes >= _SMALLEST_BYTES})
    return prepared | own | twins


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return memory.block(tensor).view(torch.uint8)


def _key(tensor: torch.Tensor) -> object:
    samples = _bytes(tensor)[:: tensor.nbytes // _SAMPLES | 1]
    return tensor.device, tensor.shape, tensor.stride(), tensor.dtype, bytes(samples.tolist())
