"""Watches Triton's launches, and lets it work without a GPU. For workers only: it patches Triton."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

_SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}


class _AbsentGpu:
    """Stands in for Triton's driver, which the compiler and the autotuner ask about the device."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """Every configuration runs once and ties, so the autotuner keeps the first."""

        def tie(launch: Callable[[], object], **_: object) -> list[float]:
            launch()
            return [1.0, 1.0, 1.0]

        return tie


def do_without_gpu(capability: int = 90) -> None:
    import triton

    triton.runtime.driver.set_active(_AbsentGpu(capability))


@contextlib.contextmanager
def watch(launched: Callable[[], None]) -> Iterator[None]:
    """Calls `launched` after each launch that succeeds."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    kind = InterpretedFunction if triton.knobs.runtime.interpret else triton.JITFunction
    real_run = kind.run

    def run(kernel: Any, *args: Any, **options: Any) -> Any:
        result = real_run(kernel, *args, **options)
        if not options.get("warmup"):
            launched()
        return result

    with patch.object(kind, "run", run):
        yield


@contextlib.contextmanager
def compile_only(target: str) -> Iterator[None]:
    """Each launch compiles its kernel for `target`, specialised as a real launch would, and runs nothing."""
    import triton

    capability = int(target.removeprefix("sm_"))
    do_without_gpu(capability)
    real_run = triton.JITFunction.run

    def run(kernel: Any, *args: Any, **options: Any) -> Any:
        compiled = real_run(kernel, *args, **{**options, "warmup": True})
        # The compiler accepts any amount. Only the launch would fail.
        needed, limit = compiled.metadata.shared / 1024, _SHARED_MEMORY_KIB.get(capability)
        if limit and needed > limit:
            raise triton.OutOfResources(needed, limit, "KiB of shared memory")
        return compiled

    with patch.object(triton.JITFunction, "run", run):
        yield
