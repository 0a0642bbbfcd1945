"""Watches Triton's launches, and lets it work without a GPU. For workers only: it patches Triton."""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

from autokernel.backends import targets
from autokernel.core.measurement import KernelResources

_TENSOR_MEMORY_COLUMNS = 512


class _AbsentGpu:
    """Stands in for Triton's driver, which the compiler and the autotuner ask about the device."""

    def __init__(self, target: targets.Target, compiled: list[KernelResources]) -> None:
        self._target, self._compiled = target, compiled

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self._target.is_nvidia:
            return GPUTarget("cuda", self._target.capability, self._target.warp_size)
        return GPUTarget("hip", self._target.name, self._target.warp_size)

    def get_current_device(self) -> int:
        """A kernel remembers its target by device, so each target is a device of its own."""
        return list(targets.TARGETS).index(self._target.name)

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """Every configuration runs once and ties, so the autotuner keeps the first that fits."""

        def tie(launch: Callable[[], object], **_: object) -> list[float]:
            before = len(self._compiled)
            launch()
            del self._compiled[before:]
            return [1.0, 1.0, 1.0]

        return tie


def do_without_gpu() -> None:
    """Call it before a candidate is imported, which may bind libdevice's functions by name."""
    import triton

    triton.runtime.driver.set_active(_AbsentGpu(targets.find("sm_90"), []))
    if triton.knobs.runtime.interpret:
        from autokernel.backends import triton_interpreter

        triton_interpreter.mend()


def precision_note() -> str | None:
    """What to tell the author if the interpreter has rounded to TF32 since this was last asked."""
    from autokernel.backends import triton_interpreter

    if not triton_interpreter.used_tf32():
        return None
    return 'A tl.dot on fp32 operands uses TF32, as on a GPU. For full precision pass input_precision="ieee"'


@contextlib.contextmanager
def watch(launched: Callable[[], None]) -> Iterator[list[KernelResources]]:
    """Calls `launched` after each launch that succeeds. On a GPU, the list is filled when the block ends."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    kind = InterpretedFunction if triton.knobs.runtime.interpret else triton.JITFunction
    real_run = kind.run
    binaries: dict[str, Any] = {}
    found: list[KernelResources] = []

    def run(kernel: Any, *args: Any, **options: Any) -> Any:
        binary = real_run(kernel, *args, **options)
        if not options.get("warmup"):
            launched()
            if binary is not None:
                _require_wait(binary)
                binaries[binary.hash] = binary
        return binary

    with patch.object(kind, "run", run):
        yield found
    found.extend(map(_resources, binaries.values()))


@contextlib.contextmanager
def compile_only(target: str) -> Iterator[list[KernelResources]]:
    """Each launch compiles its kernel for `target`, specialised as a real launch would, and runs nothing.

    The list gains each distinct kernel. A launch that the chip would refuse raises OutOfResources.
    """
    import triton

    found: list[KernelResources] = []
    real_run = triton.JITFunction.run

    def run(kernel: Any, *args: Any, **options: Any) -> Any:
        binary = real_run(kernel, *args, **{**options, "warmup": True})
        _require_wait(binary)
        resources = _resources(binary)
        if over := targets.excess(resources, _grid(kernel, args, options)):
            raise triton.OutOfResources(over.needed, over.limit, f"{over.what} on {target}")
        if (columns := getattr(binary.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
            raise triton.OutOfResources(columns, _TENSOR_MEMORY_COLUMNS, f"tensor memory on {target}")
        if resources not in found:
            found.append(resources)
        return binary

    driver = _AbsentGpu(targets.find(target), found)
    with patch.object(triton.runtime.driver, "_active", driver), patch.object(triton.JITFunction, "run", run):
        yield found


def _require_wait(binary: Any) -> None:
    """A check seldom meets this race, and a CUDA graph always does."""
    if getattr(binary.metadata, "launch_pdl", False) and "griddepcontrol.wait" not in binary.asm["ptx"]:
        raise ValueError(
            f"{binary.metadata.name} has launch_pdl=True, so it starts before its inputs are written. "
            "Call tl.extra.cuda.gdc_wait() before its first load or store"
        )


def _grid(kernel: Any, args: Sequence[Any], options: dict[str, Any]) -> Sequence[int]:
    grid = options.get("grid") or ()
    if not callable(grid):
        return grid
    defaults = {parameter.name: parameter.default for parameter in kernel.params}
    return grid({**defaults, **dict(zip(kernel.arg_names, args, strict=False)), **options})


def _resources(binary: Any) -> KernelResources:
    metadata = binary.metadata
    if metadata.target.backend == "hip":
        target, features = metadata.target.arch, targets.amdgcn_features(binary.asm["amdgcn"])
    else:
        target = f"sm_{metadata.target.arch}"
        features = targets.ptx_features(binary.asm["ptx"]) | _register_use(binary.asm["cubin"])
    return KernelResources(
        name=metadata.name,
        target=target,
        threads=metadata.num_warps * metadata.target.warp_size,
        shared_bytes=metadata.shared,
        **features,
    )


@functools.lru_cache(maxsize=64)
def _register_use(cubin: bytes) -> dict[str, int]:
    """Triton's kernels call no functions and index no local arrays, so their stack is their spills."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", report)[0]
    return {"registers": int(registers), "spill_bytes": int(stack)}
