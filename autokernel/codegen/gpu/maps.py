"""Brings a Map to kernels that fill a GPU, and whose reductions a block of threads can run."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, branch, const, make, reductions, var, walk
from autokernel.codegen.kernels import Map, Tensor, loads
from autokernel.codegen.rewrite import Rewriter, substitution
from autokernel.codegen.rows import as_rows, merge_axes
from autokernel.codegen.size import ceil_div

IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf}
_BUSY_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_SPLIT_PROGRAMS = 2048
_MAX_LONE_WORK, _MIN_SPLIT_WORK = 65536, 16384  # elements that one program reduces
_COLUMNS_TOGETHER = 64
_WARP = 32


def row_programs(kernel: Map) -> list[Map]:
    """Maps with the axes (row, column) that compute `kernel`, in order. In each of them:

    - No reduction depends on another's variable, so each is a loop of its own.
    - No reduction is so long, beside the number of its results, that a GPU would stand idle.
    - Reductions of one extent share one variable. Those that do not depend on the column and have its
      extent use the column itself, so a row that stays in registers is loaded once.
    """
    names = (f"{kernel.target.name}_{number}" for number in itertools.count())
    kernel = kernel.rewritten(Rewriter(_within_branches))
    return [_share_variables(_as_rows(part)) for part in _parts(kernel, names)]


def sum_of_exponentials(greatest: Expr) -> Expr:
    """What a softmax would divide by, if this reduction is its maximum."""
    variable, term = greatest.args
    exponential = make("exp", "float", make("sub", "float", term, greatest))
    return make("reduce", "float", variable, exponential, attr="sum" if greatest.attr == "max" else None)


def step(address: Expr, variable: Expr) -> int | None:
    """How far `address` moves as `variable` goes from 0 to 1, if data does not decide it."""
    ends = [
        substitution({other: index.literal(value * (other is variable)) for other in address.free})(address)
        for value in (0, 1)
    ]
    terms, distance = index.terms_of(index.dot(ends, [-1, 1]))
    return None if terms else distance


def runs_along_memory(reduction: Expr) -> bool:
    variable, body = reduction.args
    varying = [load for load in loads(body) if variable in load.free]
    largest = max(varying, key=lambda load: load.attr.size, default=None)
    return largest is None or step(largest.args[0], variable) in (1, -1)


def _parts(kernel: Map, names: Iterator[str]) -> list[Map]:
    kernel = kernel.rewritten(Rewriter(_flatten))
    found = reductions(kernel.body)
    for outer in found:
        variable, term = outer.args
        if any(variable in inner.free for inner in reductions(term)):
            return _with_stored(kernel, term, _in_order(term.free), names)
    for reduction in sorted(found, key=lambda reduction: len(reductions(reduction))):
        if length := _piece_length(reduction):
            return _in_pieces(kernel, reduction, length, names)
        if not reduction.free and len(kernel.axes) > 1:  # every program would repeat it
            return _with_stored(kernel, reduction, (), names)
    return [kernel]


def _within_branches(expr: Expr) -> Expr:
    """Simplifies the addresses on each side of a join by the range that its variable has there."""
    if expr.op != "branch" or expr.args[0].op != "below":
        return expr
    condition, taken, otherwise = expr.args
    terms, constant = index.terms_of(condition.args[0])
    (variable, coefficient), border = terms[0], -constant
    if len(terms) > 1 or variable.op != "var" or coefficient != 1:
        return expr

    def narrowed(side: Expr, start: int, end: int) -> Expr:
        if not any(part.op in ("floordiv", "mod") for part in walk(side)):
            return side
        offset = var(end - start)
        simpler = substitution({variable: index.shift(offset, start)})(side)
        return substitution({offset: index.shift(variable, -start)})(simpler)

    return branch(condition, narrowed(taken, 0, border), narrowed(otherwise, border, variable.attr))


def _flatten(expr: Expr) -> Expr:
    if expr.op != "reduce" or (inner := expr.args[1]).op != "reduce" or inner.attr != expr.attr:
        return expr
    parts = expr.args[0], inner.args[0]
    variable = var(parts[0].attr * parts[1].attr)
    point = index.unflatten(variable, [part.attr for part in parts])
    term = substitution(dict(zip(parts, point, strict=True)))(inner.args[1])
    return make("reduce", "float", variable, term, attr=expr.attr)


def _in_order(variables: frozenset[Expr]) -> tuple[Expr, ...]:
    return tuple(sorted(variables, key=lambda variable: variable.serial))


def _with_stored(kernel: Map, value: Expr, axes: Sequence[Expr], names: Iterator[str]) -> list[Map]:
    """`value` is stored first, for every value of `axes`."""
    shape = tuple(axis.attr for axis in axes)
    tensor = Tensor(next(names), shape, index.contiguous_strides(shape))
    address = index.dot(axes, tensor.strides)
    rest = kernel.rewritten(substitution({value: tensor.load(address)}))
    return _parts(Map(tensor, tuple(axes), address, value), names) + _parts(rest, names)


def _piece_length(reduction: Expr) -> int | None:
    extent, results = int(reduction.args[0].attr), int(math.prod(each.attr for each in reduction.free))
    together = 1 if runs_along_memory(reduction) else min(results, _COLUMNS_TOGETHER)
    programs = results // together
    if programs >= _BUSY_PROGRAMS or extent * together <= _MAX_LONE_WORK:
        return None
    return 1 << (max(extent * programs // _SPLIT_PROGRAMS, _MIN_SPLIT_WORK // together) - 1).bit_length()


def _in_pieces(kernel: Map, reduction: Expr, length: int, names: Iterator[str]) -> list[Map]:
    """Pieces are reduced in parallel and then in order, so the result is the same in every run."""
    variable, term = reduction.args
    piece, offset = var(ceil_div(variable.attr, length)), var(length)
    position = index.dot([piece, offset], [length, 1])
    identity = const(IDENTITIES[reduction.attr], "float")
    term = branch(index.below(position, variable.attr), substitution({variable: position})(term), identity)
    partial = make("reduce", "float", offset, term, attr=reduction.attr)
    kept = _in_order(reduction.free)
    axes = (*kept, piece) if runs_along_memory(reduction) else (piece, *kept)
    shape = tuple(axis.attr for axis in axes)
    tensor = Tensor(next(names), shape, index.contiguous_strides(shape))
    address = index.dot(axes, tensor.strides)
    total = make("reduce", "float", piece, tensor.load(address), attr=reduction.attr)
    rest = kernel.rewritten(substitution({reduction: total}))
    return [Map(tensor, axes, address, partial), *_parts(rest, names)]


def _as_rows(kernel: Map) -> Map:
    for reduction in reductions(kernel.body):
        along_the_column = kernel.axes and kernel.axes[-1] in reduction.free
        if along_the_column and reduction.args[0].attr >= _WARP and runs_along_memory(reduction):
            return merge_axes(kernel, len(kernel.axes))
    return as_rows(kernel)


def _share_variables(kernel: Map) -> Map:
    column = kernel.axes[1]
    shared = {(column.attr, False): column}

    def share(expr: Expr) -> Expr:
        if expr.op != "reduce":
            return expr
        old, term = expr.args
        new = shared.setdefault((old.attr, column in expr.free), var(old.attr))
        return make("reduce", "float", new, substitution({old: new})(term), attr=expr.attr)

    return replace(kernel, body=Rewriter(share)(kernel.body))
