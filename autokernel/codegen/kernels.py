"""The loop nests that a problem is lowered to. Printers turn each into one kernel step."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch.utils._pytree import tree_leaves

from autokernel.codegen.expr import Expr, Kind, make, walk
from autokernel.codegen.size import Size

KINDS: dict[torch.dtype, Kind] = {
    torch.float32: "float",
    torch.float16: "float",  # widened by a load, and rounded by a store
    torch.bfloat16: "float",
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
    fits_bfloat16: bool = False  # of an fp32 weight as it was captured; other values may take its place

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
    masked: bool = False  # the score is the scaled product plus a bias, which may hide keys


@dataclass(frozen=True)
class Phases:
    """What makes a contraction a transposed convolution: a row sums only the segments that are `taken`.

    Rows form lines of `width`, in which those that are `count` apart take the same segments.
    """

    width: int
    count: int
    taken: Expr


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
    phases: Phases | None = None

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


@dataclass(frozen=True)
class Product:
    """A GPU's contraction: target[address] = body(results). Each is the sum over depth of left * a right.

    left(batch, row, depth) and each right(batch, depth, column) is one load, and all are of one dtype.
    """

    target: Tensor
    batch: Expr
    row: Expr
    column: Expr
    depth: Expr
    left: Expr
    rights: tuple[Expr, ...]
    results: tuple[Expr, ...]  # the holes in `body`
    address: Expr
    body: Expr

    @property
    def nests(self) -> list[Nest]:
        return [(self.body, ((self.batch, self.row, self.column),))]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.left, *self.rights

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Self:
        rights, results = tuple(map(rewrite, self.rights)), tuple(map(rewrite, self.results))
        changed = {name: rewrite(getattr(self, name)) for name in ("left", "address", "body")}
        return replace(self, rights=rights, results=results, **changed)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Attention:
    """A GPU's attention: target[address] = body(result), where result = softmax(score(product)) @ values.

    product is the sum over depth of queries(batch, row, depth) * keys(batch, key, depth). Those two and
    values(batch, key, column) are each one load, of one dtype. If `causal`, keys past `row` are left out.
    The result of a row whose scores are all -inf is zero, unless `empty_is_nan`.
    """

    target: Tensor
    batch: Expr
    row: Expr
    column: Expr
    depth: Expr
    key: Expr
    queries: Expr
    keys: Expr
    values: Expr
    product: Expr  # the hole in `score`
    score: Expr
    causal: bool
    result: Expr  # the hole in `body`
    address: Expr
    body: Expr
    empty_is_nan: bool = False
    visible: Expr | None = None  # visible(batch, row), set last of all: keys from there on have no weight

    @property
    def nests(self) -> list[Nest]:
        place = self.batch, self.row
        nests: list[Nest] = [(self.body, ((*place, self.column),)), (self.score, ((*place, self.key),))]
        return [*nests, (self.visible, (place,))] if self.visible else nests

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.queries, self.keys, self.values

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Self:
        names = "queries", "keys", "values", "product", "score", "result", "address", "body"
        return replace(self, **{name: rewrite(getattr(self, name)) for name in names})  # type: ignore[arg-type]


Kernel = Map | Pack | Contraction | Product | Attention
_reads: "weakref.WeakKeyDictionary[Kernel, list[Tensor]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Lowered:
    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    kernels: tuple[Kernel, ...]
    shares_weights: bool = False  # with kernels for other sizes, so they must all be packed alike


def loads(*roots: Expr) -> list[Expr]:
    return [expr for expr in walk(*roots) if expr.op == "load"]


def varies_in_size(kernel: Kernel) -> bool:
    attributes = [expr.attr for expr in walk(*(expr for expr, _ in kernel.nests))]
    return any(isinstance(leaf, Size) for leaf in tree_leaves([kernel.target.shape, attributes]))


def reads(kernel: Kernel) -> list[Tensor]:
    if kernel not in _reads:  # fusion asks this of every pair of kernels
        _reads[kernel] = _find_reads(kernel)
    return _reads[kernel]


def _find_reads(kernel: Kernel) -> list[Tensor]:
    tensors = [load.attr for load in loads(*(expr for expr, _ in kernel.nests))]
    if isinstance(kernel, Contraction):
        tensors = [kernel.left.attr, *kernel.packed, *tensors]
    elif isinstance(kernel, Product | Attention):
        tensors = [*(operand.attr for operand in kernel.operands), *tensors]
    return list(dict.fromkeys(tensors))
