"""What a lowering rule works with."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, Kind, branch, cast, const, make, var
from autokernel.codegen.kernels import KINDS, Kernel, Map, Tensor
from autokernel.codegen.size import varies
from autokernel.core.errors import UnsupportedError

Point = Sequence[Expr]
Definition = Callable[[Point], Expr]


@dataclass(frozen=True)
class Operand:
    """A strided view of a tensor. Calling it reads one element, broadcasting as PyTorch does."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def kind(self) -> Kind:
        return KINDS[self.tensor.dtype]

    def __call__(self, point: Point) -> Expr:
        own = point[len(point) - len(self.shape) :]
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.tensor.load(index.dot(own, strides, self.offset))


@dataclass(frozen=True)
class Result:
    """The layout that torch gives an operator's result, in the generator's sizes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Builder:
    def __init__(self, for_gpu: bool, weight_names: Collection[str]) -> None:
        self.for_gpu = for_gpu
        self.kernels: list[Kernel] = []
        self.definitions: dict[Operand, Definition] = {}  # of the results of `map`
        self._weight_names = weight_names
        self._tensors = 0

    def free_name(self, name: str) -> str:
        """A program's buffers share their names with the keys of the state_dict."""
        return self.free_name(f"{name}_") if name in self._weight_names else name

    def require_dtype(self, dtype: torch.dtype) -> None:
        narrow = dtype in (torch.float16, torch.bfloat16)
        require(dtype in KINDS and (self.for_gpu or not narrow), f"{dtype} tensors{' in C++' * narrow}")

    def tensor(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, dtype: torch.dtype = torch.float32
    ) -> Operand:
        shape, strides = tuple(shape), tuple(strides or index.contiguous_strides(shape))
        self.require_dtype(dtype)
        require(0 not in shape, "empty tensors")
        require(index.is_dense(shape, strides), "results with gaps or overlaps")
        self._tensors += 1
        return Operand(Tensor(self.free_name(f"t{self._tensors}"), shape, strides, dtype), shape, strides)

    def map(
        self,
        definition: Definition,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Operand:
        """A tensor defined element by element. Its loops run in memory order."""
        result = self.tensor(shape, strides, dtype)
        point = [var(size) if size > 1 else index.literal(0) for size in shape]
        order = sorted(range(len(shape)), key=lambda axis: -result.strides[axis])
        axes = tuple(point[axis] for axis in order if shape[axis] > 1)
        body = cast(definition(point), result.kind)
        if dtype == torch.int32:  # integers are computed in 64 bits
            body = make("wrap32", "int", body)
        self.kernels.append(Map(result.tensor, axes, index.dot(point, result.strides), body))
        self.definitions[result] = definition
        return result


# A rule gets the builder, the operator's first Result, and the operator's arguments with an Operand for each
# tensor. It defines the results in order; those that it leaves out must not be used.
Rule = Callable[..., Definition | tuple[Definition, ...]]
RULES: dict[str, Rule] = {}
_SomeRule = TypeVar("_SomeRule", bound=Rule)


def rule(*operators: str) -> Callable[[_SomeRule], _SomeRule]:
    def register(function: _SomeRule) -> _SomeRule:
        assert RULES.keys().isdisjoint(operators), "the order of imports would choose between two rules"
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"the generator does not support {what}")


def require_fixed(sizes: Sequence[int], what: str) -> None:
    require(not varies(*sizes), f"{what} of sizes that vary")


def element(argument: Any, point: Point, kind: Kind) -> Expr:
    return cast(argument(point), kind) if isinstance(argument, Operand) else const(argument, kind)


def per_axis(values: Sequence[int] | int, axes: int) -> list[int]:
    """ATen lets one number stand for every axis."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * axes if len(listed) == 1 else listed


def padded(source: Operand, point: Point, fill: float) -> Expr:
    """The element at `point`, or `fill` where that lies outside."""
    outside = const(fill, source.kind)
    value = source(point)
    for position, size in reversed(list(zip(point, source.shape, strict=True))):
        value = branch(index.below(position, 0), outside, branch(index.below(position, size), value, outside))
    return value
