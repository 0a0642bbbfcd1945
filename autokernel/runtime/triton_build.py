"""Compiles a Triton step ahead of time, with no GPU. The driver launches it, so no compiler is needed."""

import hashlib
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .build import BUILT_AHEAD, BuildError
from .cuda_build import kernel_parameters
from .program import Launch

_WARP = 32


class BuiltAhead(NamedTuple):
    cubin: bytes
    name: str
    threads: int
    shared_bytes: int
    overlaps: bool
    parameters: int  # Triton adds pointers to scratch memory after the kernel's own


def find_built(step: Launch, dtypes: Sequence[torch.dtype], architecture: str) -> BuiltAhead | None:
    if not BUILT_AHEAD.is_dir() or not is_plain_kernel(step):
        return None
    entry = _entry(step, dtypes, architecture)
    if not (facts := entry / "launch.json").exists():
        return None
    return BuiltAhead((entry / "kernel.cubin").read_bytes(), **json.loads(facts.read_bytes()))


def is_plain_kernel(step: Launch) -> bool:
    """Not an autotuner, which needs real tensors and a GPU."""
    return type(step.kernel) is importlib.import_module("triton").JITFunction


def build_triton_ahead(step: Launch, dtypes: Sequence[torch.dtype], architecture: str) -> Path:
    """Raises BuildError for a kernel that only Triton's own launcher can start."""
    if not architecture.startswith("sm_") or not is_plain_kernel(step):
        raise BuildError("it is tuned at run time, or is not for an NVIDIA GPU")
    binary = _compile(step, dtypes, architecture)
    facts = binary.metadata
    if facts.num_ctas > 1 or facts.launch_cooperative_grid or facts.global_scratch_size:
        raise BuildError("it needs a cluster, a cooperative launch or scratch memory")
    launch = {
        "name": facts.name,
        "threads": _WARP * facts.num_warps,
        "shared_bytes": facts.shared,
        "overlaps": facts.launch_pdl,
        "parameters": kernel_parameters(binary.asm["ptx"])[facts.name].count(".param"),
    }
    entry = _entry(step, dtypes, architecture)
    entry.mkdir(parents=True, exist_ok=True)
    (entry / "kernel.cubin").write_bytes(binary.asm["cubin"])
    (entry / "launch.json").write_text(json.dumps(launch))  # the last marks the entry as whole
    return entry


def _compile(step: Launch, dtypes: Sequence[torch.dtype], architecture: str) -> Any:
    """As a launch would specialise it: for pointers that are aligned to 16 bytes."""
    triton = importlib.import_module("triton")
    parameters, end = step.kernel.params, len(dtypes) + len(step.sizes)
    pointers, sizes, others = parameters[: len(dtypes)], parameters[len(dtypes) : end], parameters[end:]
    is_plain_size = [each.annotation_type == "i64" and each.do_not_specialize for each in sizes]
    if not all([*is_plain_size, *(each.is_constexpr for each in others)]):
        raise BuildError("it has an argument that is no tensor, tl.constexpr or unspecialised tl.int64 size")
    constants = {each.name: step.options.get(each.name, each.default) for each in others}
    types = {
        each.name: triton.runtime.jit.mangle_type(torch.empty(0, dtype=dtype))
        for each, dtype in zip(pointers, dtypes, strict=True)
    }
    types |= {each.name: "i64" for each in sizes}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(dtypes))}
    source = triton.compiler.ASTSource(
        step.kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    target = triton.backends.compiler.GPUTarget("cuda", int(architecture.removeprefix("sm_")), _WARP)
    options = {name: value for name, value in step.options.items() if name not in constants}
    return triton.compile(source, target=target, options=options)


def _entry(step: Launch, dtypes: Sequence[torch.dtype], architecture: str) -> Path:
    inputs = repr((step.kernel.cache_key, list(dtypes), sorted(step.options.items())))
    return BUILT_AHEAD / f"{hashlib.sha256(inputs.encode()).hexdigest()[:24]}-{architecture}"
