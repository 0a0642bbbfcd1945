"""The calls into NVIDIA's driver, which torch has loaded already."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p

LIBRARY = "libcuda.so.1"
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # of CUlaunchAttributeID
_SIGNATURES: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernelEx": [c_void_p] * 4,
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
}


class CudaError(RuntimeError):
    """The driver refused a call."""


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL(LIBRARY)
    for name, types in _SIGNATURES.items():
        getattr(driver, name).argtypes = types
    return driver


def _call(name: str, *arguments: object, about: str = "") -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        raise CudaError(f"CUDA error: {(text.value or b'unknown').decode()} ({code}) in {name}{about}")


class _Context:
    """A device's primary context, which is torch's. A thread may have another one current, or none."""

    def __init__(self, index: int) -> None:
        device, self._handle = c_int(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), index)
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), device)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


_context = functools.cache(_Context)
_shared_bytes_allowed: dict[int | None, int] = {}


@functools.cache
def _module(cubin: bytes, device: int) -> c_void_p:
    """Never unloaded, as a CUDA graph may hold its kernels."""
    module = c_void_p()
    hint = ". If the driver is older than nvcc, set CUDA_HOME to a toolkit that nvidia-smi's version covers"
    _call("cuModuleLoadData", byref(module), cubin, about=hint)
    return module


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("count", c_uint),
    )


_OVERLAPPING = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))


class Launcher:
    """One kernel on one device, with its block and dynamic shared memory.

    One that `overlaps` may start before the previous kernel has ended, and must wait for that itself.
    """

    def __init__(
        self, cubin: bytes, name: str, device: int, block: Sequence[int], shared: int, overlaps: bool = False
    ) -> None:
        self._context, self._function, self._overlaps = _context(device), c_void_p(), overlaps
        self._about = f" for {name}, block {tuple(block)}, {shared} bytes of shared memory"
        self._block_and_shared = *(*block, 1, 1)[:3], shared
        with self._context:
            _call("cuModuleGetFunction", byref(self._function), _module(cubin, device), name.encode())
            # Static and dynamic memory over 48 KB needs asking. Steps may share a kernel, so never lower it.
            if shared > _shared_bytes_allowed.get(self._function.value, 0):
                limit = _MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call("cuFuncSetAttribute", self._function, limit, shared, about=self._about)
                _shared_bytes_allowed[self._function.value] = shared

    def __call__(self, stream: int, grid: Sequence[int], arguments: Sequence[int]) -> None:
        """Every argument has 64 bits. The driver copies them before it returns, also into a graph."""
        if 0 in grid:
            return
        count = len(arguments)
        table = (ctypes.c_int64 * (2 * count))()  # their addresses, then themselves
        first = ctypes.addressof(table) + 8 * count
        table[:] = [*range(first, first + 8 * count, 8), *arguments]
        sizes = *(*grid, 1, 1)[:3], *self._block_and_shared
        configuration = byref(_Configuration(sizes, stream, _OVERLAPPING, self._overlaps))
        with self._context:
            _call(
                "cuLaunchKernelEx",
                configuration,
                self._function,
                table,
                None,
                about=f"{self._about}, grid {grid}",
            )
