"""A problem's DYNAMIC_DIMS as symbols for tracing, and those symbols as the generator's sizes."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv

from autokernel.capture.dims import Dims
from autokernel.codegen import index, size
from autokernel.codegen.lowering.builder import require
from autokernel.runtime.sizes import evaluate, is_formula

Layout = tuple[Sequence[Any], Sequence[Any]]  # a shape and strides, of numbers or symbols

_SMALLEST_SYMBOL = 2  # torch fixes a size of 0 or 1
_TRIED_SIZES = (2, 3, 7, 100, 4099)


class Symbols:
    def __init__(self, dims: Dims, inputs: Sequence[torch.Tensor]) -> None:
        self._dims, self._inputs = dims, inputs
        self.environment = ShapeEnv(duck_shape=False) if dims else None
        self.traced: dict[str, Any] = {}  # by the problem's name
        self._sizes: dict[sympy.Symbol, int] = {}
        declared = {name for axes in dims.values() for name in axes.values()}
        examples = {
            name: max(_SMALLEST_SYMBOL, inputs[at].shape[axis])
            for at, axes in dims.items()
            for axis, name in axes.items()
            if not is_formula(name, declared)
        }
        # A region's names stay, since its callers use them. Others might not be identifiers.
        keep = all(re.fullmatch(r"n\d+", name) for name in examples)
        for position, (name, example) in enumerate(examples.items()):
            assert self.environment is not None
            own = name if keep else f"n{position}"
            symbol = self.environment.create_symbol(example, ConstantSource(own), DimDynamic.DYNAMIC)
            self.traced[name] = self.environment.create_symintnode(symbol, hint=example)
            self._sizes[symbol] = size.named(own, example)

    def layout(self, position: int, values: Mapping[str, Any]) -> Layout:
        """An input's shape and strides, with its axes in the example's order."""
        real, named = self._inputs[position], self._dims.get(position)
        if not named:
            return real.shape, real.stride()
        shape, strides = list(real.shape), [1] * real.dim()
        for axis, name in named.items():
            shape[axis] = values[name] if name in values else evaluate(name, values)
        order = real.dim_order() if index.is_dense(real.shape, real.stride()) else range(real.dim())
        for inner, outer in itertools.pairwise(reversed(order)):
            strides[outer] = strides[inner] * shape[inner]
        return shape, strides

    def size(self, value: Any) -> int:
        return self._convert(value.node.expr) if isinstance(value, torch.SymInt) else value

    def sizes(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(self.size, values))

    def kept_open(self) -> contextlib.AbstractContextManager[object]:
        """Before torch 2.13, the C++ form of operators such as matmul asks for sizes as plain numbers."""
        return enable_python_dispatcher() if self.environment else contextlib.nullcontext()

    def choosing_an_algorithm(self) -> contextlib.AbstractContextManager[object]:
        """What torch asks of the sizes in order to pick one of its kernels does not bind ours."""
        return self.environment.suppress_guards() if self.environment else contextlib.nullcontext()

    def require_general_trace(self, runs_at: Callable[[Mapping[str, int]], bool]) -> None:
        """What tracing assumed of the sizes must hold wherever the problem runs at all."""
        for guard in self.environment.guards if self.environment else ():
            if isinstance(guard.expr, sympy.Ne) and guard.expr.rhs == 1:
                continue  # torch asks this of every size, and a loop of one turn needs no other code
            for values in self._tried():
                holds = guard.expr.xreplace(dict(zip(self._sizes, map(sympy.Integer, values), strict=True)))
                if not holds:
                    runs = runs_at(dict(zip(self.traced, values, strict=True)))
                    require(not runs, "code that takes another path at other sizes")

    def _tried(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(_TRIED_SIZES, repeat=len(self._sizes))

    def _convert(self, formula: sympy.Expr) -> int:
        if formula.is_Integer:
            return int(formula)
        if formula in self._sizes:
            return self._sizes[formula]
        parts = [self._convert(part) for part in formula.args]
        if formula.is_Add:
            return sum(parts)
        if formula.is_Mul:
            return math.prod(parts)
        if formula.is_Pow and parts[1] > 0:
            return math.prod([parts[0]] * parts[1])
        # This is how torch writes the stride of an axis that might be empty.
        if formula.func.__name__ == "Max" and parts[0] == 1:
            return parts[1]
        require(isinstance(formula, FloorDiv), f"the size {formula}")
        return parts[0] // parts[1]
