"""Makes Triton's interpreter compute what a GPU would. For workers only: it patches Triton 3.6 to 3.9."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from autokernel.backends import triton_libdevice

_TF32_BITS = np.uint32(0xFFFFE000)  # tensor cores ignore the rest of an fp32 operand
_tf32_dots: set[bool] = set()
_patched_scopes: set[int] = set()


def used_tf32() -> bool:
    """Since this was last asked."""
    used = bool(_tf32_dots)
    _tf32_dots.clear()
    return used


@functools.cache
def mend() -> None:
    builder = InterpreterBuilder
    # The interpreter holds bf16 as uint16, and would compute on those integers.
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma", "create_rsqrt", "create_erf"):
        _wrap(builder, name, _through_fp32)
    _wrap(builder, "cast_impl", _cast)
    _wrap(builder, "create_dot", _dot)
    _wrap(ReduceOps, "sum", _sum)
    _wrap(ScanOps, "cumsum", _scan)
    _wrap(ScanOps, "cumprod", _scan)
    builder.get_bf16 = lambda self, value: _narrow(np.array([value], dtype=np.float32))
    # These ignore a NaN on a GPU. Triton 3.6 passes it on.
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)
    _wrap(interpreter, "_implicit_cvt", _argument)
    _wrap(interpreter, "_patch_lang_tensor", _patch_tensor)
    _wrap(interpreter, "_patch_lang", _patch_once)
    _wrap(GridExecutor, "__call__", _launch)
    # Outside debug mode these checks are computed and then dropped.
    interpreter.TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None  # its launches never overlap
    triton_libdevice.install()


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets what it replaces as its first argument."""
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: wrapper(real, *args, **options))


def _is_bf16(value: Any) -> bool:
    return type(value) is TensorHandle and value.data.dtype == np.uint16 and value.dtype.scalar == tl.bfloat16


def _widen(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << np.uint32(16)).view(np.float32), tl.float32)


def _narrow(values: np.ndarray) -> TensorHandle:
    """Rounds to the nearest bf16, and ties to even."""
    values = np.asarray(values, dtype=np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _through_fp32(real: Callable[..., Any], builder: Any, *args: Any) -> Any:
    if not any(map(_is_bf16, args)):
        return real(builder, *args)
    result = real(builder, *map(_widen, args)).data
    return TensorHandle(result, tl.int1) if result.dtype == np.bool_ else _narrow(result)


def _cast(real: Callable[..., Any], builder: Any, source: Any, dtype: Any) -> Any:
    source = _widen(source)
    return _narrow(source.data) if dtype.scalar == tl.bfloat16 else real(builder, source, dtype)


def _dot(
    real: Callable[..., Any], builder: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any
) -> Any:
    if a.data.dtype == np.float32 and precision.name == "TF32":
        _tf32_dots.add(True)
        a, b = (TensorHandle((x.data.view(np.uint32) & _TF32_BITS).view(np.float32), x.dtype) for x in (a, b))
    return real(builder, _widen(a), _widen(b), total, precision, *rest)


def _sum(real: Callable[..., Any], reduction: Any, tensor: Any) -> Any:
    """A GPU adds bf16 in a tree, and rounds at every level."""
    if not _is_bf16(tensor.handle):
        return real(reduction, tensor)
    values = _widen(tensor.handle).data
    for axis in range(values.ndim) if reduction.axis is None else [reduction.axis]:
        while values.shape[axis] > 1:
            values = _widen(_narrow(np.add(*np.split(values, 2, axis)))).data
    total = values.sum(reduction.axis, keepdims=bool(reduction.keep_dims))
    return reduction.to_tensor(_narrow(total).data[()], tl.bfloat16)


def _scan(real: Callable[..., Any], scan: Any, tensor: Any) -> Any:
    if not _is_bf16(tensor.handle):
        return real(scan, tensor)
    (result,) = real(scan, scan.to_tensor(_widen(tensor.handle).data, tl.float32))
    return [scan.to_tensor(_narrow(result.handle.data).data, tl.bfloat16)]


def _argument(real: Callable[..., Any], value: Any) -> Any:
    """A GPU gets a float argument as fp32, which promotes the half-precision values that it meets."""
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], dtype=np.float32), tl.float32), tl.float32)
    return real(value)


def _patch_tensor(real: Callable[..., Any], tensor: Any, scope: Any) -> None:
    """For loops with run-time bounds: Triton 3.6 calls int() on an array, which numpy 2.4 refuses."""
    real(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patch_once(real: Callable[..., Any], function: Any) -> Any:
    """Triton patches its language anew at each call of a helper such as tl.sum, which is most of its time."""
    if id(function.__globals__) in _patched_scopes:
        return None
    _patched_scopes.add(id(function.__globals__))
    return real(function)


def _launch(real: Callable[..., Any], executor: Any, *args: Any, **options: Any) -> Any:
    annotations = inspect.get_annotations(executor.fn)
    executor.constexprs += [
        name for name, kind in annotations.items() if str(kind).endswith(("fp64", "float64"))
    ]
    _patched_scopes.clear()
    try:
        with np.errstate(all="ignore"):  # a GPU overflows in silence, as masked lanes often do
            return real(executor, *args, **options)
    finally:
        _patched_scopes.clear()
