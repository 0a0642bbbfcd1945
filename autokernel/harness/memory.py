"""Makes memory faults visible: guard zones around tensors, and poison in those never written."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from autokernel.harness.compare import leaves
from autokernel.harness.precision import LightDispatchMode
from autokernel.runtime import memory as runtime_memory

aten = torch.ops.aten
_GUARD_BYTES = 4096
_POISON = 0xFF  # NaN in every float format
# Not poison, because a kernel that overruns an input as well would copy that unchanged.
_OUTPUT_GUARD = 0xA5
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_INITIALISED = {
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones),
    *(aten.full, aten.full_like, aten.new_full, aten.clone),
}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree).values() if isinstance(leaf, torch.Tensor)]


def is_allocation(operator: Any) -> bool:
    return operator.overloadpacket in _INITIALISED or operator.overloadpacket in _UNINITIALISED


def moved(tree: Any, device: torch.device) -> Any:
    """A copy whose tensors lie on `device`, with their strides and offsets."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        storage = bytes_of(tensor).to(device, copy=True).untyped_storage()
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return tree_map(lambda leaf: move(leaf) if torch.is_tensor(leaf) else copy.deepcopy(leaf), tree)


def shares_memory(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    spans = [(each.data_ptr(), each.nbytes()) for each in (tensor.untyped_storage() for tensor in second)]
    return any(
        start <= tensor.data_ptr() < start + size
        for tensor in first
        if tensor.numel()
        for start, size in spans
    )


def poison_scratch() -> None:
    """Or a program's step could pass on what the call before had left there."""
    for block in runtime_memory.idle_scratch:
        block.fill_(_POISON)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Guarded:
    """Memory laid out like a tensor's, full of poison, between two guard zones."""

    def __init__(self, like: torch.Tensor, device: torch.device, guard: int = _POISON) -> None:
        size = like.untyped_storage().nbytes()
        self._guard = guard
        self._block = torch.full((size + 2 * _GUARD_BYTES,), guard, dtype=torch.uint8, device=device)
        self._block[_GUARD_BYTES:-_GUARD_BYTES] = _POISON
        # A slice of the storage, so that the tensor's storage offset is what it would have been.
        inner = self._block.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + size]
        self.tensor = torch.empty(0, dtype=like.dtype, device=device)
        self.tensor.set_(inner, like.storage_offset(), like.shape, like.stride())

    def fill(self, like: torch.Tensor) -> None:
        self._block[_GUARD_BYTES:-_GUARD_BYTES] = bytes_of(like)

    def overrun(self) -> str | None:
        zones = (
            ("before the start", self._block[:_GUARD_BYTES]),
            ("past the end", self._block[-_GUARD_BYTES:]),
        )
        for where, zone in zones:
            if count := int((zone != self._guard).count_nonzero()):
                return f"wrote {count} bytes {where} of a tensor of shape {list(self.tensor.shape)}"
        return None


class GuardedAllocations(LightDispatchMode):
    """Guards each tensor that the code under it allocates."""

    def __init__(self) -> None:
        super().__init__()
        self.allocations: list[Guarded] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not is_allocation(func) or func._schema.is_mutable:
            return result
        if result.numel() == 0 or result.is_meta or result.layout != torch.strided or result.is_pinned():
            return result
        guarded = Guarded(result, result.device, _OUTPUT_GUARD)
        if func.overloadpacket in _INITIALISED:
            guarded.fill(result)
        self.allocations.append(guarded)
        return guarded.tensor
