"""Prints a Map as loops that threads share, around a loop along the lanes."""

import math
from collections.abc import Callable

from autokernel.codegen.candidate import Printed
from autokernel.codegen.cpp.reductions import GroupedMap
from autokernel.codegen.cpp.step import Step
from autokernel.codegen.cpp.values import CppEmitter, Loop, block
from autokernel.codegen.expr import Expr, reductions
from autokernel.codegen.kernels import Map, reads
from autokernel.codegen.rows import as_rows, has_row_reductions, with_loops
from autokernel.codegen.size import ceil_div
from autokernel.core.knob import Choices, Knob, knob

_ROW_PIECE = 2048  # a long row is shared among threads in pieces of this many elements
_COLUMN_PIECE = 256  # where each column is a group, threads share a row in pieces of this many


def map_knobs() -> list[Knob]:
    return [
        knob("map.sharing", "threading", ["even", "serial", "dynamic"]),
        knob("map.unroll", "compute", [1, 2, 4]),
    ]


def print_map(kernel: Map, position: int, choices: Choices) -> Printed:
    # The knobs are those of the default fusion, which may have had no Map.
    choices = {each.name: each.values[0] for each in map_knobs()} | choices
    step = Step(f"{'reduce' if reductions(kernel.body) else 'map'}{position}", reads(kernel), kernel.target)
    if isinstance(kernel, GroupedMap):
        units, work = _by_groups(step.emitter, kernel, choices)
    else:
        units, work = _by_rows(step.emitter, as_rows(kernel), choices)
    return step.ending_in(f"for_each<{choices['map.sharing']}>(step, {units}, {work});", kernel)


def _by_rows(emitter: CppEmitter, kernel: Map, choices: Choices) -> tuple[int, str]:
    """The number of units of work, and the lambda that does one."""
    row, column = kernel.axes
    pieces = 1 if has_row_reductions(kernel) else ceil_div(column.attr, _ROW_PIECE)

    def store() -> str:
        return emitter.store(kernel.target, kernel.address, kernel.body)

    def run_row() -> str:
        if column.attr == 1:
            return store()
        span = f"0, {column.attr}" if pieces == 1 else _piece(emitter, "row", pieces, _ROW_PIECE, column)
        return _along_lanes(emitter, column, span, store, choices)

    head = f"[=](Index {'row' if pieces == 1 else 'unit'})"
    return row.attr * pieces, emitter.function(head, {row: "row"}, Loop(), run_row)


def _by_groups(emitter: CppEmitter, kernel: GroupedMap, choices: Choices) -> tuple[int, str]:
    """The same in three loops: over its groups, over its other rows, and along the lanes."""
    columns_are_groups = kernel.axes[-1] in kernel.groups
    column_axes = _column_axes(kernel)
    others = kernel.axes[: -len(column_axes)]
    group_axes = [axis for axis in others if axis in kernel.groups]
    merged = with_loops(kernel, group_axes, column_axes, [axis for axis in others if axis not in group_axes])
    group, column, row = merged.axes
    pieces = ceil_div(column.attr, _COLUMN_PIECE) if columns_are_groups else 1

    def store() -> str:
        return emitter.store(merged.target, merged.address, merged.body)

    def over_rows(body: Callable[[], str]) -> str:
        with emitter.scope({row: "row"}, emitter.context) as lines:
            emitter.emit(body())
        return block(f"for (Index row = 0; row < {row.attr}; ++row)", lines)

    def run_group() -> str:
        if not columns_are_groups:
            return over_rows(lambda: _along_lanes(emitter, column, f"0, {column.attr}", store, choices))
        span = _piece(emitter, "group", pieces, _COLUMN_PIECE, column)
        return _along_lanes(emitter, column, span, lambda: over_rows(store), choices)

    head = f"[=](Index {'unit' if columns_are_groups else 'group'})"
    return group.attr * pieces, emitter.function(head, {group: "group"}, Loop(), run_group)


def _piece(emitter: CppEmitter, outer: str, pieces: int, length: int, column: Expr) -> str:
    """Takes `unit` apart into the variable `outer` and a piece of the columns, whose span it returns."""
    emitter.emit(f"const Index {outer} = unit / {pieces}, begin = unit % {pieces} * {length};")
    return f"begin, least(begin + {length}, {column.attr})"


def _along_lanes(
    emitter: CppEmitter, column: Expr, span: str, body: Callable[[], str], choices: Choices
) -> str:
    function = emitter.vector_function({column: "column"}, body, capture="&")
    return f"for_vectors<{choices['map.unroll']}>({span}, {function});"


def _column_axes(kernel: GroupedMap) -> tuple[Expr, ...]:
    """The last axes that can share one vector loop. Either all of them are groups or none is."""
    length = as_rows(Map(kernel.target, kernel.axes, kernel.address, kernel.body)).axes[1].attr
    axes = kernel.axes[-1:]
    for axis in reversed(kernel.axes[:-1]):
        if (axis in kernel.groups) != (axes[0] in kernel.groups) or math.prod(a.attr for a in axes) >= length:
            break
        axes = (axis, *axes)
    return axes
