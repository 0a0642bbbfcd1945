"""Real tensors: their layout, their content hash and their files."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch

from autokernel.core.graph import TensorSpec

_PIECE_ELEMENTS = 1 << 16


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorSpec(shape=tuple(tensor.shape), strides=tensor.stride(), dtype=dtype)


def without_overlap(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a dense copy if its elements may share memory and so could not be loaded."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return tensor.contiguous()
        extent += (size - 1) * stride
    return tensor


def fits_bfloat16(tensor: object) -> bool:
    """Whether it is an fp32 matrix on the CPU that bfloat16 would hold exactly, as one saved in that type."""
    if not (isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.layout == torch.strided):
        return False
    if tensor.dtype != torch.float32 or tensor.dim() != 2 or not tensor.numel():
        return False
    pieces = tensor.detach().view(torch.int32).split(1 + _PIECE_ELEMENTS // tensor.shape[1])
    return not any((piece & 0xFFFF).any() for piece in pieces)


def content_hash(tensor: torch.Tensor) -> str:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = plain.cpu().contiguous().as_strided([plain.numel()], [1])
    hashed = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    hashed.update(flat.view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


def store(tensor: torch.Tensor, folder: Path) -> str:
    """Writes the tensor unless it is there already. Returns its path within `folder`."""
    name = f"tensors/{content_hash(tensor)}.safetensors"
    path = folder / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(safetensors.torch.save({"tensor": tensor.detach().cpu().contiguous()}))
        partial.replace(path)
    return name
