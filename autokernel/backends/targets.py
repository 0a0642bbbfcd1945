"""The GPUs that kernels can be compiled for, what each can launch, and what PTX shows. Imports no torch."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from autokernel.core.errors import SetupError
from autokernel.core.measurement import KernelResources

_KIB = 1024
_REGISTER_GRANULE = 8  # a thread's registers are allotted in multiples of this


class Target(NamedTuple):
    """An architecture's limits. `multiprocessors` is that of the typical `card`; others differ."""

    name: str
    card: str
    multiprocessors: int
    shared_bytes_per_block: int
    shared_bytes_per_multiprocessor: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    registers_per_multiprocessor: int = 64 * _KIB
    registers_per_thread: int = 255
    threads_per_block: int = 1024
    warp_size: int = 32
    grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_"))


TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", "T4", 40, 64 * _KIB, 64 * _KIB, 1024, 16),
        Target("sm_80", "A100", 108, 163 * _KIB, 164 * _KIB, 2048, 32),
        Target("sm_86", "A40", 84, 99 * _KIB, 100 * _KIB, 1536, 16),
        Target("sm_87", "Jetson AGX Orin", 16, 163 * _KIB, 164 * _KIB, 1536, 16),
        Target("sm_89", "L40S", 142, 99 * _KIB, 100 * _KIB, 1536, 24),
        Target("sm_90", "H100", 132, 227 * _KIB, 228 * _KIB, 2048, 32),
        Target("sm_100", "B200", 148, 227 * _KIB, 228 * _KIB, 2048, 32),
        Target("sm_103", "B300", 148, 227 * _KIB, 228 * _KIB, 2048, 32),
        Target("sm_120", "RTX 5090", 170, 99 * _KIB, 100 * _KIB, 1536, 24),
        Target("sm_121", "DGX Spark", 48, 99 * _KIB, 100 * _KIB, 1536, 24),
        Target(
            "gfx942",
            "MI300X",
            304,
            64 * _KIB,
            64 * _KIB,
            2048,
            32,
            registers_per_multiprocessor=128 * _KIB,
            registers_per_thread=512,
            warp_size=64,
        ),
    )
}


def find(name: str) -> Target:
    if name not in TARGETS:
        raise SetupError(f"{name!r} is not a GPU target. Name one of {', '.join(TARGETS)}.")
    return TARGETS[name]


class Excess(NamedTuple):
    needed: int
    limit: int
    what: str


def excess(kernel: KernelResources, grid: Sequence[int] = ()) -> Excess | None:
    """The first limit of its target that a launch would pass. Compilers accept such kernels in silence."""
    target = find(kernel.target)
    demands = [
        Excess(kernel.shared_bytes, target.shared_bytes_per_block, "bytes of shared memory"),
        Excess(kernel.threads, target.threads_per_block, "threads in a block"),
        Excess(kernel.registers, target.registers_per_thread, "registers in a thread"),
        Excess(_block_registers(kernel, target), target.registers_per_multiprocessor, "registers in a block"),
        *(
            Excess(blocks, limit, f"blocks on axis {axis} of the grid")
            for axis, (blocks, limit) in enumerate(zip(grid, target.grid, strict=False))
        ),
    ]
    return next((demand for demand in demands if demand.needed > demand.limit), None)


def fault(kernel: KernelResources, grid: Sequence[int] = ()) -> str | None:
    """Why the kernel's target cannot launch it, or None."""
    over = excess(kernel, grid)
    return over and f"{kernel.name} needs {over.needed} {over.what}, and {kernel.target} allows {over.limit}"


def resident_blocks(kernel: KernelResources) -> dict[str, int]:
    """How many blocks fit on one multiprocessor, by each thing that limits them."""
    target = find(kernel.target)
    reserved = _KIB if target.shared_bytes_per_multiprocessor > target.shared_bytes_per_block else 0
    return {
        "warps": target.threads_per_multiprocessor // _whole_warps(kernel, target),
        "blocks": target.blocks_per_multiprocessor,
        "registers": target.registers_per_multiprocessor // max(1, _block_registers(kernel, target)),
        "shared memory": target.shared_bytes_per_multiprocessor // max(1, kernel.shared_bytes + reserved),
    }


def occupancy(kernel: KernelResources) -> tuple[float, str]:
    """The share of a multiprocessor's threads that the kernel can fill, and what limits it."""
    target, limits = find(kernel.target), resident_blocks(kernel)
    limiter = min(limits, key=limits.__getitem__)
    return limits[limiter] * _whole_warps(kernel, target) / target.threads_per_multiprocessor, limiter


def _whole_warps(kernel: KernelResources, target: Target) -> int:
    return max(1, math.ceil(kernel.threads / target.warp_size)) * target.warp_size


def _block_registers(kernel: KernelResources, target: Target) -> int:
    return math.ceil(kernel.registers / _REGISTER_GRANULE) * _REGISTER_GRANULE * _whole_warps(kernel, target)


def ptx_features(ptx: str) -> dict[str, Any]:
    """The fields of KernelResources that show in one kernel's PTX."""
    code = re.sub(r'//.*|/\*[\s\S]*?\*/|".*"', "", ptx)
    loads = re.findall(r"\bld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", code)
    copies = re.findall(r"\bcp\.async\.c[ag]\S*\s[^;]*?\],\s*(0x\w+|\d+)", code)
    bulk = "cp.async.bulk" in code
    widths = [int(lanes or 1) * int(bits) for lanes, bits in loads] + [8 * int(size, 0) for size in copies]
    return {
        "load_bits": max([128 * bulk, *widths]),
        "tensor_cores": bool(re.search(r"\b(mma\.s[yp]|wmma\.mma|wgmma\.mma|tcgen05\.mma)", code)),
        "async_copies": bulk or bool(copies),
        "shuffles": bool(re.search(r"\b(shfl|redux)\.sync", code)),
        "barriers": bool(re.search(r"\b(bar|barrier)(\.cta)?\.(sync|red)|\bmbarrier\.", code)),
    }


def amdgcn_features(assembly: str) -> dict[str, Any]:
    """The same for AMD, whose assembly also states registers and spills."""
    code = re.sub(r';.*|".*"', "", assembly)

    def stated(field: str) -> int:
        return max(map(int, re.findall(rf"\.{field}:\s*(\d+)", code)), default=0)

    bits = {"ubyte": 8, "sbyte": 8, "ushort": 16, "sshort": 16, "short": 16, "dword": 32}
    loads = re.findall(rf"\b(?:global|buffer)_load_(?:lds_)?({'|'.join(bits)})(?:x(\d))?", code)
    return {
        "registers": stated("vgpr_count"),
        "spill_bytes": 4 * stated("vgpr_spill_count"),
        "load_bits": max((bits[kind] * int(count or 1) for kind, count in loads), default=0),
        "tensor_cores": bool(re.search(r"\bv_(s?mfma|wmma)", code)),
        "async_copies": bool(re.search(r"\bglobal_load_lds|\bbuffer_load.*\blds\b", code)),
        "shuffles": bool(re.search(r"\bds_(b?permute|swizzle)|_dpp\b", code)),
        "barriers": "s_barrier" in code,
    }
