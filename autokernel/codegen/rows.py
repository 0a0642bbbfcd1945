"""Brings a Map to the two loops that printers run: rows, and one axis of vector lanes."""

import math
from collections.abc import Sequence

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, reductions, var, walk
from autokernel.codegen.kernels import Map, loads
from autokernel.codegen.rewrite import Lanes, substitution

MAX_STRIDE = 4  # elements this far apart are loaded in vectors and shuffled
_SHORT_WINDOW = 8


def as_rows(kernel: Map) -> Map:
    """The same Map with the axes (row, column). A column of extent 1 leaves the lanes to its reductions."""
    if not kernel.axes or kernel.body.kind == "int" or reductions_want_the_lanes(kernel):
        return merge_axes(kernel, len(kernel.axes))
    best = merge_axes(kernel, len(kernel.axes) - 1)
    for first_column_axis in reversed(range(len(kernel.axes) - 1)):
        merged = merge_axes(kernel, first_column_axis)
        if _column_divisions(merged) > _column_divisions(best):
            break
        best = merged
    return best


def runs_along(body: Expr, variable: Expr, widest: int = 1) -> bool:
    """Whether vectors along `variable` need no gather."""
    lanes = Lanes(variable)
    return variable.attr > 1 and all(lanes.stride(load.args[0]) in range(widest + 1) for load in loads(body))


def has_row_reductions(kernel: Map) -> bool:
    """Whether splitting a row would repeat a reduction."""
    return any(kernel.axes[1] not in expr.free for expr in reductions(kernel.body))


def reductions_want_the_lanes(kernel: Map) -> bool:
    column = kernel.axes[-1]
    return any(
        column in expr.free
        and not runs_along(expr, column, MAX_STRIDE if expr.args[0].attr < _SHORT_WINDOW else 1)
        and runs_along(expr.args[1], expr.args[0])
        for expr in reductions(kernel.body)
    )


def merge_axes(kernel: Map, first_column_axis: int) -> Map:
    return with_loops(kernel, kernel.axes[:first_column_axis], kernel.axes[first_column_axis:])


def with_loops(kernel: Map, *loops: Sequence[Expr]) -> Map:
    """The same Map with one axis for each of `loops`, which share its axes among them."""
    axes = tuple(var(math.prod(axis.attr for axis in loop)) for loop in loops)
    mapping: dict[Expr, Expr] = {}
    for merged, loop in zip(axes, loops, strict=True):
        mapping.update(zip(loop, index.unflatten(merged, [axis.attr for axis in loop]), strict=True))
    rewrite = substitution(mapping)
    return Map(kernel.target, axes, rewrite(kernel.address), rewrite(kernel.body))


def _column_divisions(kernel: Map) -> int:
    return sum(expr.op in ("floordiv", "mod") and kernel.axes[1] in expr.free for expr in walk(kernel.body))
