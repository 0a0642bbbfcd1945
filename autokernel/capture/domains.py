"""Which values a region's tensors may hold."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from autokernel.capture.operators import base, is_attention, op_name, operand, value
from autokernel.capture.regions import Region

_MASKED_OUT = -1e4  # the mildest value that models add to hide a score


def valid_range(region: Region, node: Node, tensor: torch.Tensor) -> tuple[int, int] | None:
    """For integers: the whole axis if they do nothing but index, or else the range that was seen."""
    seen = seen_range(tensor)
    if seen and (length := _indexed_length(region, node)):
        return min(0, seen[0]), length - 1
    return seen


def seen_range(tensor: torch.Tensor) -> tuple[int, int] | None:
    """None unless it holds integers."""
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        return None
    return int(tensor.min()), int(tensor.max())


def is_mask(region: Region, node: Node, tensor: torch.Tensor) -> bool:
    if tensor.dtype != torch.bool and (
        isinstance(tensor, torch.nn.Parameter) or _indexed_length(region, node)
    ):
        return False
    masks = [operand(reader, "attn_mask") for reader in region.operators if is_attention(reader)]
    return looks_like_mask(tensor, used_as_one=node in map(base, filter(None, masks)))


def looks_like_mask(tensor: torch.Tensor, used_as_one: bool = False) -> bool:
    if tensor.dtype == torch.bool:
        return True
    low, high = tensor.min().item(), tensor.max().item()
    if not tensor.is_floating_point():
        return low >= 0 and high == 1
    if low <= torch.finfo(tensor.dtype).min:
        return True
    hides = low <= _MASKED_OUT or (low, high) == (0, 1) or used_as_one
    return hides and bool(((tensor == low) | (tensor == high)).all())


def _indexed_length(region: Region, node: Node) -> int | None:
    """The shortest axis that the node indexes. None if the region has any other use for it."""
    lengths = []
    for reader in region.operators:
        for source in reader.all_input_nodes:
            if base(source) is node:
                lengths += [length for index, length in _indices(reader) if index is source] or [0]
    return min(lengths) or None


def _indices(reader: Node) -> Iterator[tuple[Node, int]]:
    shape = value(reader.all_input_nodes[0]).shape
    match op_name(reader):
        case "embedding":
            yield operand(reader, "indices"), shape[0]
        case "gather" | "index_select" if shape:
            yield operand(reader, "index"), shape[operand(reader, "dim")]
        case "index":
            yield from zip(operand(reader, "indices"), shape, strict=False)
