"""What this machine is, and the most that it can do."""

import functools
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import torch

from autokernel.core.errors import SetupError
from autokernel.core.profile import Ceilings
from autokernel.harness.gpu_timing import l2_bytes
from autokernel.harness.timing import Contender, interleave
from autokernel.profiling.gpu_ceilings import gpu_ceilings
from autokernel.runtime import Buffer, Kernel, Program
from autokernel.runtime.build import BuildError
from autokernel.runtime.executable import Executable
from autokernel.runtime.memory import arena

_USUAL_CACHE_BYTES = 32 << 20  # where the system does not say
_ROUNDS = 1 << 20
_FLOPS_PER_ROUND = 2 * 192  # see ceilings.cpp
# Reads are in blocks of 8 streams whose length is no power of two, so that they use different cache sets.
_BLOCK_FLOATS = 8 * 2064
_CACHED_BLOCKS = 2
_CACHED_PASSES = 2000


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """The size of the device's last cache."""
    if device.type == "cuda":
        return l2_bytes(device)
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().rstrip("K\n")) << 10 for size in sizes), default=_USUAL_CACHE_BYTES)


def measure_ceilings(device: torch.device, dtype: str) -> Ceilings:
    """The best of several runs, on a CPU on torch's threads: noise only ever lowers a rate."""
    if device.type == "cuda":
        return gpu_ceilings(device, dtype)
    threads = torch.get_num_threads()
    cached = _CACHED_BLOCKS * _BLOCK_FLOATS
    uncached = _BLOCK_FLOATS * max(
        _CACHED_BLOCKS, min(8 * cache_bytes(device), 1 << 30) // (4 * _BLOCK_FLOATS * threads)
    )
    data = arena(4 * uncached * threads).view(torch.float32).fill_(0.5)
    loops = {
        "flops": _loop("multiply_add", data, _ROUNDS),
        "memory": _loop("read_floats", data, uncached, 1),
        "memory in order": _loop("read_in_order", data, uncached, 1),
        "cache": _loop("read_floats", data, cached, _CACHED_PASSES),
    }
    try:
        best_s = {name: min(times) / 1e3 for name, times in interleave(loops, seconds=0.5).items()}
    except BuildError as error:
        raise SetupError(f"cannot measure this machine's ceilings: {error}") from error
    return Ceilings(
        flops_per_s=threads * _ROUNDS * _FLOPS_PER_ROUND / best_s["flops"],
        memory_bytes_per_s=data.nbytes / min(best_s["memory"], best_s["memory in order"]),
        cache_bytes_per_s=threads * 4 * cached * _CACHED_PASSES / best_s["cache"],
    )


def highest(measured: Sequence[Ceilings]) -> Ceilings:
    rates = ("flops_per_s", "memory_bytes_per_s", "cache_bytes_per_s")
    return measured[0].model_copy(update={rate: max(getattr(m, rate) for m in measured) for rate in rates})


def _loop(name: str, data: torch.Tensor, *sizes: int) -> Contender:
    executable = Executable(
        Program(
            inputs=["data"],
            outputs=["sink"],
            steps=[Kernel(name, ["data"], ["sink"], sizes)],
            buffers={"data": Buffer(data.shape), "sink": Buffer([torch.get_num_threads(), 16])},
            source=resources.files(__package__).joinpath("ceilings.cpp").read_text(encoding="utf-8"),
        )
    )
    return lambda: executable([data], [])
