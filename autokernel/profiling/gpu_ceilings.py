"""The most that a GPU does: copies for its memory and its L2 cache, library products for its arithmetic."""

import contextlib
import functools

import torch

from autokernel.core.profile import Ceilings
from autokernel.harness import gpu_timing
from autokernel.harness.gpu_lock import exclusive
from autokernel.harness.tf32 import tf32_matmuls
from autokernel.harness.timing import Contender, turn

_COPY_BYTES = 1 << 30
_CACHED_COPIES = 50
_PRODUCT_SIZE = 8192
_SECONDS = 0.1


def gpu_ceilings(device: torch.device, dtype: str) -> Ceilings:
    flops = {}
    for name in ("float32", "tf32", "float16", "bfloat16"):
        with tf32_matmuls(name == "tf32"), contextlib.suppress(RuntimeError):  # old chips lack bfloat16
            flops[name] = _product_rate(device, getattr(torch, name, torch.float32))
    return Ceilings(
        flops_per_s=flops.get(dtype, flops["float32"]),
        memory_bytes_per_s=copy_bandwidth(device),
        cache_bytes_per_s=_copy_rate(device, gpu_timing.l2_bytes(device) // 4, _CACHED_COPIES),
        flops_by_dtype=flops,
    )


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a copy that is far larger than the cache."""
    return _copy_rate(device, min(_COPY_BYTES, torch.cuda.mem_get_info(device)[0] // 8), 1)


def _copy_rate(device: torch.device, size: int, copies: int) -> float:
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    # The driver's copy and a kernel's: either can be the faster.
    ways = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
    seconds = min(_best_seconds(device, way, copies) for way in ways)
    return 2 * source.nbytes / seconds


def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = _PRODUCT_SIZE if torch.cuda.mem_get_info(device)[0] > 2 * _COPY_BYTES else _PRODUCT_SIZE // 4
    left, right, result = torch.randn(3, size, size, dtype=dtype, device=device)
    return 2 * size**3 / _best_seconds(device, lambda: torch.mm(left, right.T, out=result), 1)


def _best_seconds(device: torch.device, run: Contender, repeats: int) -> float:
    def repeated() -> None:
        for _ in range(repeats):
            run()

    with exclusive(device):
        repeated()
        replay = gpu_timing.captured(repeated) if repeats > 1 else None  # or launches would set the pace
        return min(turn(functools.partial(gpu_timing.replay_seconds, replay or repeated), _SECONDS)) / repeats
