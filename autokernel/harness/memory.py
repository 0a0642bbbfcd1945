"""Makes memory faults visible: guard zones around tensors, and poison in those never written."""

from collections.abc import Sequence
from typing import Any

import torch

from autokernel.harness.compare import leaves
from autokernel.harness.precision import LightDispatchMode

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


def shares_memory(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    spans = [(each.data_ptr(), each.nbytes()) for each in (tensor.untyped_storage() for tensor in second)]
    return any(
        start <= tensor.data_ptr() < start + size
        for tensor in first
        if tensor.numel()
        for start, size in spans
    )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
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
        self._block[_GUARD_BYTES:-_GUARD_BYTES] = _bytes_of(like)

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
        initialised = func.overloadpacket in _INITIALISED
        if not (initialised or func.overloadpacket in _UNINITIALISED) or func._schema.is_mutable:
            return result
        if result.numel() == 0 or result.is_meta or result.layout != torch.strided:
            return result
        guarded = Guarded(result, result.device, _OUTPUT_GUARD)
        if initialised:
            guarded.fill(result)
        self.allocations.append(guarded)
        return guarded.tensor
