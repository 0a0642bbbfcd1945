"""Prints a GroupedMap as three loops: over its groups, over its other rows, and along the lanes."""

import math
from collections.abc import Callable, Sequence

from autokernel.codegen import index
from autokernel.codegen.cpp.reductions import GroupedMap
from autokernel.codegen.cpp.schedule import ceil_div
from autokernel.codegen.cpp.values import CppEmitter, Loop
from autokernel.codegen.emitter import indented
from autokernel.codegen.expr import Expr, var
from autokernel.codegen.kernels import Map
from autokernel.codegen.rewrite import Lanes, substitution
from autokernel.codegen.rows import as_rows
from autokernel.core.knob import Choices

_COLUMN_PIECE = 256  # where each column is a group, threads share a row in pieces of this many


def print_groups(emitter: CppEmitter, kernel: GroupedMap, choices: Choices) -> str:
    columns_are_groups = kernel.axes[-1] in kernel.groups
    column_axes = _column_axes(kernel)
    others = kernel.axes[: -len(column_axes)]
    mapping: dict[Expr, Expr] = {}

    def merge(axes: Sequence[Expr]) -> Expr:
        merged = var(math.prod(axis.attr for axis in axes))
        mapping.update(zip(axes, index.unflatten(merged, [axis.attr for axis in axes]), strict=True))
        return merged

    group, column = merge([axis for axis in others if axis in kernel.groups]), merge(column_axes)
    row = merge([axis for axis in others if axis not in kernel.groups])
    rewrite = substitution(mapping)
    pieces = ceil_div(column.attr, _COLUMN_PIECE) if columns_are_groups else 1

    def store() -> str:
        return emitter.store(kernel.target, rewrite(kernel.address), rewrite(kernel.body))

    def over_rows(body: Callable[[], str]) -> str:
        with emitter.scope({row: "row"}, emitter.context) as lines:
            emitter.emit(body())
        return "\n".join([f"for (Index row = 0; row < {row.attr}; ++row) {{", *indented(lines, "  "), "}"])

    def over_columns(span: str, body: Callable[[], str]) -> str:
        loop = Loop(Lanes(column), count="lanes")
        function = emitter.function("[&](Index column, int lanes)", {column: "column"}, loop, body)
        return f"for_vectors<{choices.get('map.unroll', 1)}>({span}, {function});"

    def run_group() -> str:
        if not columns_are_groups:
            return over_rows(lambda: over_columns(f"0, {column.attr}", store))
        emitter.emit(f"const Index group = unit / {pieces}, begin = unit % {pieces} * {_COLUMN_PIECE};")
        return over_columns(f"begin, least(begin + {_COLUMN_PIECE}, {column.attr})", lambda: over_rows(store))

    head = f"[=](Index {'unit' if columns_are_groups else 'group'})"
    work = emitter.function(head, {group: "group"}, Loop(), run_group)
    return f"for_each<{choices.get('map.sharing', 'even')}>(step, {group.attr * pieces}, {work});"


def _column_axes(kernel: GroupedMap) -> tuple[Expr, ...]:
    """The last axes that can share one vector loop. Either all of them are groups or none is."""
    length = as_rows(Map(kernel.target, kernel.axes, kernel.address, kernel.body)).axes[1].attr
    axes = kernel.axes[-1:]
    for axis in reversed(kernel.axes[:-1]):
        if (axis in kernel.groups) != (axes[0] in kernel.groups) or math.prod(a.attr for a in axes) >= length:
            break
        axes = (axis, *axes)
    return axes
