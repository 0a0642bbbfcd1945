"""libdevice's common functions for Triton's interpreter, which has none. They are correctly rounded here."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_MODULES = ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice")
_NAMED_AS_IN_TORCH = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor "
    "fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()},
    **{f"fast_{name}f": getattr(torch, name) for name in ("sin", "cos", "tan", "tanh", "exp", "pow")},
    **{f"fast_{name}f": getattr(torch, name) for name in ("log", "log2", "log10")},
    **{f"{name}_rn": getattr(torch, name) for name in ("add", "sub", "mul", "div", "sqrt", "rsqrt")},
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("rint", "nearbyint", "llrint", "float2int_rn"), torch.round),
    **dict.fromkeys(("round", "llround"), lambda x: (x + x.sign() / 2).trunc()),
    **dict.fromkeys(("exp10", "fast_exp10f"), lambda x: 10**x),
    **dict.fromkeys(("finitef", "isfinited"), torch.isfinite),
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "cospi": lambda x: (torch.pi * x).cos(),
    "erfcx": torch.special.erfcx,
    "fast_dividef": torch.div,
    "fdim": lambda x, y: (x - y).clamp(min=0),
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "rcp_rn": torch.reciprocal,
    "saturatef": lambda x: x.nan_to_num(0).clamp(0, 1),
    "sinpi": lambda x: (torch.pi * x).sin(),
}
_INTEGER_RESULTS = {"llrint": tl.int64, "llround": tl.int64, "float2int_rn": tl.int32, "signbit": tl.int32}


def install() -> None:
    for module in map(importlib.import_module, _MODULES):
        for name, function in _FUNCTIONS.items():
            if hasattr(module, name):
                setattr(module, name, _interpreted(name, function))


def _interpreted(name: str, function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*args: Any, **_: Any) -> Any:
        tensors = [interpreter_semantic.to_tensor(arg) for arg in args]
        dtype = tensors[0].dtype
        if any(each.dtype.is_floating() and each.dtype.primitive_bitwidth < 32 for each in tensors) or not (
            dtype.is_floating() or name == "abs"
        ):
            raise TypeError(f"libdevice.{name} takes fp32 or fp64, also on a GPU. Cast with .to(tl.float32)")
        # The harness watches the operators that a candidate runs, and these are not the candidate's.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            values = function(*(torch.from_numpy(x.handle.data.astype(np.float64)) for x in tensors)).numpy()
        dtype = _INTEGER_RESULTS.get(name, tl.int1 if values.dtype == np.bool_ else dtype)
        storage = "bool" if dtype == tl.int1 else dtype.name.replace("fp", "float")
        is_block = any(each.type.is_block() for each in tensors)
        kind = tl.block_type(dtype, list(values.shape)) if is_block else dtype
        return tl.tensor(TensorHandle(values.astype(storage), dtype), kind)

    return call
