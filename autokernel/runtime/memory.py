"""Layouts, scratch memory and the plan that lets buffers share it."""

import ctypes
import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .program import Buffer

ALIGNMENT = 128
_FRESH_PAGES_BYTES = 32 << 20  # from here on, glibc maps new memory for every allocation
Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a tensor's shape, strides and dtype


def strides_of(buffer: Buffer) -> tuple[int, ...]:
    if buffer.strides is not None:
        return tuple(buffer.strides)
    return tuple(math.prod(buffer.shape[axis + 1 :]) for axis in range(len(buffer.shape)))


def form_of(buffer: Buffer) -> Form:
    return tuple(buffer.shape), strides_of(buffer), buffer.dtype


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def block(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view from the tensor's first element to its last, gaps included."""
    return tensor.as_strided([span(tensor.shape, tensor.stride())], [1])


def aligned_bytes(buffer: Buffer) -> int:
    return -(-span(buffer.shape, strides_of(buffer)) * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT


def allocate(buffer: Buffer, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.empty_strided(buffer.shape, strides_of(buffer), dtype=buffer.dtype, device=device)


def layout_of(tensor: torch.Tensor) -> Buffer:
    return Buffer(tensor.shape, tensor.dtype, tensor.stride())


def placement(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The strides that matter: an axis of size 1 may have any."""
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1]


def conform(name: str, tensor: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    """`tensor` as `buffer` lays it out, copied only if it must be."""
    if tensor.shape != tuple(buffer.shape) or tensor.dtype != buffer.dtype:
        raise ValueError(
            f"{name} is {tensor.dtype} {tuple(tensor.shape)}, "
            f"but the program declares {buffer.dtype} {tuple(buffer.shape)}"
        )
    strides = strides_of(buffer)
    if tensor.stride() == strides or placement(tensor.shape, tensor.stride()) == placement(
        tensor.shape, strides
    ):
        return tensor
    copy = allocate(buffer, tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def arena(size: int) -> torch.Tensor:
    """Long-lived bytes. Streaming weights is bound by TLB misses."""
    return _on_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu"))


def allocate_results(wanted: Sequence[tuple[Form, int]]) -> list[torch.Tensor]:
    """From forms and their bytes. A large one would take a fault for each small page."""
    guards: Any = torch._C._dynamo.guards
    # Inductor's way is quicker, but hides from a dispatch mode, which is how a check guards results.
    empty = _dispatched if torch._C._len_torch_dispatch_stack() else guards._empty_strided_cpu
    return [
        empty(*form) if size < _FRESH_PAGES_BYTES else _on_huge_pages(empty(*form)) for form, size in wanted
    ]


def _dispatched(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start, size = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, tensor.untyped_storage().nbytes()
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def in_one_arena(layouts: Sequence[Buffer]) -> list[torch.Tensor]:
    """Zeroed, so that what two programs prepare alike is equal in its padding too."""
    if not layouts:
        return []
    sizes = [aligned_bytes(layout) for layout in layouts]
    pieces = arena(sum(sizes)).zero_().split(sizes)
    return [
        piece.view(layout.dtype).as_strided(layout.shape, strides_of(layout))
        for piece, layout in zip(pieces, layouts, strict=True)
    ]


idle_scratch: list[torch.Tensor] = []


def borrow_scratch(size: int) -> torch.Tensor:
    """Memory for one call alone. It is pooled because fresh pages cost a fault each."""
    try:
        scratch = idle_scratch.pop()
    except IndexError:
        return arena(size)
    return scratch if scratch.numel() >= size else arena(size)


def return_scratch(scratch: torch.Tensor) -> None:
    idle_scratch.append(scratch)


def scratch_bytes() -> int:
    return sum(scratch.nbytes for scratch in idle_scratch)


def plan_offsets(sizes: Mapping[str, int], lifetimes: Mapping[str, range]) -> tuple[dict[str, int], int]:
    """An offset per name and the total size, such that names that live in the same step do not overlap."""
    offsets: dict[str, int] = {}
    live: list[str] = []
    for name in sorted(sizes, key=lambda name: lifetimes[name].start):
        live = sorted(
            (other for other in live if lifetimes[name].start in lifetimes[other]), key=offsets.__getitem__
        )
        offset = 0
        for other in live:
            if offset + sizes[name] <= offsets[other]:
                break
            offset = offsets[other] + sizes[other]
        offsets[name] = offset
        live.append(name)
    return offsets, max((offsets[name] + size for name, size in sizes.items()), default=0)
