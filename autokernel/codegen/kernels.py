"""The loop nests that a problem is lowered to. Printers turn each into one kernel step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from autokernel.codegen.expr import Expr, Kind, make, walk

KINDS: dict[torch.dtype, Kind] = {
    torch.float32: "float",
    torch.int64: "int",
    torch.int32: "int",
    torch.bool: "bool",
}

# An expression and the loops around it, outermost first. One level may hold several variables.
Nest = tuple[Expr, tuple[tuple[Expr, ...], ...]]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    role: Literal["input", "weight", "computed"] = "computed"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self, address: Expr) -> Expr:
        return make("load", KINDS[self.dtype], address, attr=self)


@dataclass(frozen=True)
class Map:
    """target[address] = body, for every value of `axes`. The body may hold reductions."""

    target: Tensor
    axes: tuple[Expr, ...]
    address: Expr
    body: Expr

    @property
    def nests(self) -> list[Nest]:
        return [(self.body, (self.axes[:-1], self.axes[-1:]))]

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Self:
        return replace(self, body=rewrite(self.body))


@dataclass(frozen=True)
class Pack:
    """The right side of a contraction, body(batch, depth, column), in the panels that its tile reads."""

    target: Tensor
    batch: Expr
    depth: Expr
    column: Expr
    body: Expr

    @property
    def nests(self) -> list[Nest]:
        return [(self.body, ((self.batch, self.depth, self.column),))]

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Self:
        return replace(self, body=rewrite(self.body))


@dataclass(frozen=True)
class Softmax:
    """What makes a contraction attention: the product becomes weights for the rows of `values`."""

    key: Expr
    product: Expr  # the hole in `score`
    score: Expr
    values: Tensor
    causal: bool


@dataclass(frozen=True)
class Contraction:
    """target[address] = body(result), where result is the sum over segment and depth of left * right.

    `left` is a load that runs along `depth` with stride 1. `right` is the target of a Pack.
    """

    target: Tensor
    batch: Expr
    row: Expr
    column: Expr
    segment: Expr
    depth: Expr
    left: Expr
    right: Tensor
    result: Expr  # the hole in `body`
    address: Expr
    body: Expr
    softmax: Softmax | None = None

    @property
    def nests(self) -> list[Nest]:
        nests: list[Nest] = [(self.body, ((self.batch, self.row, self.column),))]
        if self.softmax:
            nests.append((self.softmax.score, ((self.batch, self.row, self.softmax.key),)))
        return nests

    @property
    def packed(self) -> list[Tensor]:
        return [self.right, self.softmax.values] if self.softmax else [self.right]

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Self:
        softmax = self.softmax and replace(self.softmax, score=rewrite(self.softmax.score))
        return replace(self, body=rewrite(self.body), softmax=softmax)


Kernel = Map | Pack | Contraction


@dataclass(frozen=True)
class Lowered:
    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    kernels: tuple[Kernel, ...]


def loads(*roots: Expr) -> list[Expr]:
    return [expr for expr in walk(*roots) if expr.op == "load"]


def reads(kernel: Kernel) -> list[Tensor]:
    tensors = [load.attr for load in loads(*(expr for expr, _ in kernel.nests))]
    if isinstance(kernel, Contraction):
        tensors = [kernel.left.attr, *kernel.packed, *tensors]
    return list(dict.fromkeys(tensors))
