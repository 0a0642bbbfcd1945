"""Operators that only move elements: joins, padding and gathers. Views need no rule."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, branch, const, make
from autokernel.codegen.kernels import KINDS
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    Point,
    Result,
    element,
    padded,
    require,
    require_fixed,
    rule,
)
from autokernel.codegen.lowering.pointwise import apply


def _replaced(point: Point, axis: int, position: Expr) -> list[Expr]:
    moved = list(point)
    moved[axis] = position
    return moved


@rule("cat")
def _concatenate(_: Builder, result: Result, parts: Sequence[Operand], axis: int = 0) -> Definition:
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]

    def define(point: Point) -> Expr:
        *leading, value = (
            element(part, _replaced(point, axis, index.shift(point[axis], -start)), KINDS[result.dtype])
            for part, start in zip(parts, starts, strict=False)
        )
        for earlier, end in reversed(list(zip(leading, starts[1:], strict=False))):
            value = branch(index.below(point[axis], end), earlier, value)
        return value

    return define


@dataclass(frozen=True)
class Padding:
    """A Definition that a convolution can take apart."""

    source: Operand
    before: Sequence[int]
    fill: float

    def __call__(self, point: Point) -> Expr:
        place = [index.shift(position, -margin) for position, margin in zip(point, self.before, strict=True)]
        return padded(self.source, place, self.fill)


@rule("constant_pad_nd")
def _pad(_: Builder, result: Result, source: Operand, margins: Sequence[int], fill: float = 0) -> Definition:
    return Padding(source, [*[0] * (result.ndim - len(margins) // 2), *reversed(margins[::2])], fill)


@rule("roll")
def _roll(
    _: Builder, result: Result, source: Operand, shifts: Sequence[int], axes: Sequence[int] = ()
) -> Definition:
    require_fixed([*shifts, *(result.shape[axis] for axis in axes or range(result.ndim))], "rolls")

    def define(point: Point) -> Expr:
        if not axes:
            place = index.dot(point, index.contiguous_strides(result.shape), -shifts[0])
            return source(index.unflatten(index.mod(place, math.prod(result.shape)), result.shape))
        for shift, axis in zip(shifts, axes, strict=True):
            point = _replaced(point, axis, index.mod(index.shift(point[axis], -shift), result.shape[axis]))
        return source(point)

    return define


@rule("flip")
def _flip(_: Builder, result: Result, source: Operand, axes: Sequence[int]) -> Definition:
    flipped = {axis % max(1, result.ndim) for axis in axes}
    return lambda point: source(
        [
            index.dot([p], [-1], source.shape[axis] - 1) if axis in flipped else p
            for axis, p in enumerate(point)
        ]
    )


@rule("embedding")
def _embedding(_: Builder, result: Result, table: Operand, rows: Operand, *_args: Any) -> Definition:
    return lambda point: table([index.checked(rows(point[:-1]), table.shape[0]), point[-1]])


@rule("gather")
def _gather(_: Builder, result: Result, source: Operand, axis: int, positions: Operand) -> Definition:
    return lambda point: source(_replaced(point, axis, index.checked(positions(point), source.shape[axis])))


@rule("index_select")
def _select(_: Builder, result: Result, source: Operand, axis: int, positions: Operand) -> Definition:
    return lambda point: source(
        _replaced(point, axis, index.checked(positions([point[axis]]), source.shape[axis]))
    )


@rule("index", "_unsafe_index")
def _index(_: Builder, result: Result, source: Operand, indices: Sequence[Operand | None]) -> Definition:
    given = {axis: positions for axis, positions in enumerate(indices) if positions is not None}
    require(all(positions.kind == "int" for positions in given.values()), "indexing by a mask")
    rank = max(len(positions.shape) for positions in given.values())
    # As in NumPy, the indices' axes stand where the indexed ones were if those are adjacent, else first.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0

    def define(point: Point) -> Expr:
        others = iter([*point[:first], *point[first + rank :]])
        place = []
        for axis, size in enumerate(source.shape):
            if axis in given:
                position = given[axis](point[first : first + rank])
                negative = make("lt", "bool", position, const(0, "int"))
                place.append(
                    index.checked(
                        make("where", "int", negative, apply("add", position, size), position), size
                    )
                )
            else:
                place.append(next(others))
        return source(place)

    return define
