"""Running sums and products: each block of a vector's length by itself, joined by a scan of the blocks."""

from typing import Any

from autokernel.codegen import index
from autokernel.codegen.expr import COMBINERS, IDENTITIES, Expr, branch, const, make, var
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    Point,
    Result,
    padded,
    require,
    require_fixed,
    rule,
)
from autokernel.codegen.lowering.pointwise import apply
from autokernel.codegen.lowering.reductions import reduce
from autokernel.codegen.rewrite import MAX_LANES


def _scan(builder: Builder, source: Operand, axis: int, combine: str) -> Definition:
    neutral, length = IDENTITIES[combine], min(MAX_LANES, source.shape[axis])
    identity = const(neutral, "float")
    places = builder.map(lambda point: point[0], [length])  # as floats, which compare in vectors

    def at(point: Point, position: Expr) -> list[Expr]:
        return [*point[:axis], position, *point[axis + 1 :]]

    def member(point: Point, block: Expr, offset: Expr) -> Expr:
        return padded(source, at(point, index.dot([block, offset], [length, 1])), neutral)

    def within_block(point: Point) -> Expr:
        offset = var(length)
        is_reached = make("le", "bool", places([offset]), places([index.mod(point[axis], length)]))
        term = member(point, index.floordiv(point[axis], length), offset)
        return reduce(combine, [offset], make("where", "float", is_reached, term, identity))

    def total(point: Point) -> Expr:
        offset = var(length)
        return reduce(combine, [offset], member(point, point[axis], offset))

    if source.shape[axis] == length:
        return within_block
    shape = [*source.shape[:axis], (source.shape[axis] - 1) // length, *source.shape[axis + 1 :]]
    carried = builder.map(_scan(builder, builder.map(total, shape), axis, combine), shape)

    def define(point: Point) -> Expr:
        previous = index.shift(index.floordiv(point[axis], length), -1)
        before = branch(index.below(previous, 0), identity, carried(at(point, previous)))
        return apply(COMBINERS[combine], before, within_block(point))

    return define


def _running(combine: str) -> None:
    @rule(f"cum{combine}")
    def lower(builder: Builder, result: Result, source: Operand, axis: int, **_options: Any) -> Definition:
        require(source.kind == "float" and result.dtype.is_floating_point, f"cum{combine} of integers")
        require(combine == "sum" or not builder.for_gpu, "cumprod on a GPU")
        require_fixed(source.shape[axis:][:1], f"cum{combine} along axes")
        return _scan(builder, source, axis % result.ndim, combine) if result.ndim else source


_running("sum")
_running("prod")
