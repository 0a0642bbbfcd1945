"""What a candidate declares so that it composes with others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Size = Any  # an int, or for one that varies, Python over named sizes: "n0", "n0 * 64"


@dataclass(frozen=True)
class Buffer:
    """A tensor's layout. Strides are in elements, and row-major when left out.

    A `per_thread` buffer is scratch: each thread of a kernel step gets a copy of its own.
    A name in a size gets its value from the first input that has an axis of just that name.
    """

    shape: Sequence[Size]
    dtype: torch.dtype = torch.float32
    strides: Sequence[Size] | None = None
    per_thread: bool = False


@dataclass(frozen=True)
class Kernel:
    """Runs the C++ function `AK_STEP(name)` on every thread. It gets `reads`, then `writes`."""

    name: str
    reads: Sequence[str]
    writes: Sequence[str]
    sizes: Sequence[Size] = ()


@dataclass(frozen=True)
class Launch:
    """Runs a Triton kernel: `kernel[grid](*reads, *writes, *sizes, **options)`."""

    kernel: Any
    grid: Sequence[Size]
    reads: Sequence[str]
    writes: Sequence[str]
    options: Mapping[str, Any] = field(default_factory=dict)
    sizes: Sequence[Size] = ()


@dataclass(frozen=True)
class CudaLaunch:
    """Runs `extern "C" __global__ void name(...)` of the program's `cuda_source` on torch's current stream.

    It gets the pointers of `reads`, then `writes`, then each of `sizes` as a `long long`.
    The pointers are aligned to 16 bytes.
    """

    name: str
    grid: Sequence[Size]
    block: Sequence[int]
    reads: Sequence[str]
    writes: Sequence[str]
    sizes: Sequence[Size] = ()
    shared_bytes: int = 0  # of dynamic shared memory


@dataclass(frozen=True)
class Library:
    """Calls Python: `function(*reads)` returns one tensor, or one per name in `writes`."""

    function: Callable[..., Any]
    reads: Sequence[str]
    writes: Sequence[str]


@dataclass(frozen=True)
class Call:
    """Runs a candidate, given as its `ModelNew` class, on named values. Its program, if any, is inlined."""

    candidate: type[torch.nn.Module]
    inputs: Sequence[str]
    weights: Sequence[str]
    outputs: Sequence[str]
    sizes: Mapping[str, str] = field(default_factory=dict)  # by the candidate's name for it: the caller's


Step = Kernel | Launch | CudaLaunch | Library | Call


@dataclass(frozen=True, eq=False)
class Program:
    """Named buffers and the steps that fill them.

    `prepare` runs once per set of weights and may read nothing else; `steps` run on every call.
    `buffers` gives the layout of each name that a kernel of any language touches.
    `weights` are `state_dict` keys.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    steps: Sequence[Step]
    weights: Sequence[str] = ()
    prepare: Sequence[Step] = ()
    buffers: Mapping[str, Buffer] = field(default_factory=dict)
    source: str = ""
    cuda_source: str = ""
