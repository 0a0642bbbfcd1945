"""Arranges fused reductions for a processor: in vectors, beside their readers, and among the threads."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autokernel.codegen import index
from autokernel.codegen.expr import COMBINERS, Expr, make, reductions, var, walk
from autokernel.codegen.fusion import inliner, split_axes
from autokernel.codegen.kernels import Kernel, Map, Tensor, loads, reads, varies_in_size
from autokernel.codegen.rewrite import MAX_LANES, Rewriter, substitution
from autokernel.codegen.rows import reductions_want_the_lanes, runs_along

_PIECE_WORK, _MIN_PIECES, _MIN_PIECE_ROWS = 16384, 4, 32
_MIN_GROUPS = 16  # with fewer, threads would stand idle


@dataclass(frozen=True)
class GroupedMap(Map):
    """A Map whose loops over `groups` run outermost, since its reductions depend on those axes alone."""

    groups: frozenset[Expr]


def arrange_reductions(kernels: Sequence[Kernel], outputs: Sequence[Tensor]) -> list[Kernel]:
    if any(map(varies_in_size, kernels)):  # the pieces and groups are cut to fixed sizes
        return list(kernels)
    arranged: list[Kernel] = []
    unflattened = [k.rewritten(Rewriter(_unflatten)) if isinstance(k, Map) else k for k in kernels]
    for kernel in _join_readers(unflattened, outputs):
        names = (f"{kernel.target.name}_{number}" for number in itertools.count())
        arranged += _in_pieces(kernel, names) if type(kernel) is Map else [kernel]
    return arranged


def _reduce(combine: str, variable: Expr, term: Expr) -> Expr:
    return make("reduce", "float", variable, term, attr=combine) if variable.attr > 1 else term


def _unflatten(expr: Expr) -> Expr:
    """A loop whose variable is divided, so that its vectors would be gathered, becomes two."""
    if expr.op != "reduce" or runs_along(expr.args[1], expr.args[0]):
        return expr
    variable, term = expr.args
    sizes = index.divisors(term, variable)
    if not sizes:
        return expr
    outer, inner = var(variable.attr // min(sizes)), var(min(sizes))
    term = substitution({variable: index.dot([outer, inner], [inner.attr, 1])})(term)
    return _reduce(expr.attr, outer, _reduce(expr.attr, inner, term))


def _is_guarded(expr: Expr, body: Expr) -> bool:
    return expr in walk(*(part for part in walk(body) if part.op == "branch"))


def _join_readers(kernels: list[Kernel], outputs: Sequence[Tensor]) -> list[Kernel]:
    """The statistics of a norm or a softmax are taken group by group, while the group is in the cache."""
    for position in reversed(range(len(kernels))):
        producer = kernels[position]
        if type(producer) is not Map or producer.target in outputs or not reductions(producer.body):
            continue
        readers = [reader for reader in kernels if producer.target in reads(reader)]
        if len(readers) == 1 and isinstance(readers[0], Map) and (joined := _joined(producer, readers[0])):
            kernels = [joined if k is readers[0] else k for k in kernels if k is not producer]
    return kernels


def _joined(producer: Map, reader: Map) -> GroupedMap | None:
    reader = split_axes(reader, producer.target)
    use, *others = (load for load in loads(reader.body) if load.attr is producer.target)
    axes, groups = frozenset(reader.axes), use.free
    if set(reads(producer)).isdisjoint(reads(reader)):  # nothing would stay in the cache
        return None
    if others or not groups < axes or reader.body.kind == "int" or _is_guarded(use, reader.body):
        return None
    count = math.prod(axis.attr for axis in groups)
    if count > producer.target.size or count < _MIN_GROUPS * (MAX_LANES if reader.axes[-1] in groups else 1):
        return None
    joined = GroupedMap(reader.target, reader.axes, reader.address, inliner(producer)(reader.body), groups)
    hoisted = all(each.free in (groups, axes) for each in reductions(joined.body) if each.free <= axes)
    return joined if hoisted and not reductions_want_the_lanes(joined) else None


def _work(expr: Expr) -> int:
    """The elements that one value of a reduction takes in."""
    variable, term = expr.args
    return variable.attr * max((_work(each) for each in reductions(term) if variable in each.free), default=1)


def _in_pieces(kernel: Map, names: Iterator[str]) -> list[Map]:
    """A long reduction with few results runs in pieces, which are then joined in a fixed order."""
    for reduction in sorted(reductions(kernel.body), key=lambda each: len(reductions(each))):
        variable, term = reduction.args
        kept = tuple(axis for axis in kernel.axes if axis in reduction.free)
        length = max(1, _PIECE_WORK * variable.attr // _work(reduction))
        if runs_along(term, variable):
            length = max(MAX_LANES, length - length % MAX_LANES)
        results = math.prod(axis.attr for axis in kept)
        if kept and not runs_along(term, variable) and kept[-1].attr >= MAX_LANES:
            # Columns are summed side by side, so threads can share only the other results, or the pieces.
            length, results = max(_MIN_PIECE_ROWS, length // kept[-1].attr), results // kept[-1].attr
        is_long = variable.attr // length >= max(_MIN_PIECES, results)
        if is_long and len(kept) == len(reduction.free) and not _is_guarded(reduction, kernel.body):
            partial, total = _split(reduction, kept, length, next(names))
            steps = [partial]
            if len(kept) < len(kernel.axes):
                steps.append(_stored(total, kept, next(names)))
                total = steps[-1].target.load(steps[-1].address)
            return [*steps, *_in_pieces(kernel.rewritten(substitution({reduction: total})), names)]
    return [kernel]


def _split(reduction: Expr, kept: tuple[Expr, ...], length: int, name: str) -> tuple[Map, Expr]:
    """The Map of the pieces' results, and what makes the whole of them."""
    (variable, term), combine = reduction.args, reduction.attr
    piece, offset, rest = var(variable.attr // length), var(length), var(variable.attr % length)
    part = substitution({variable: index.dot([piece, offset], [length, 1])})(term)
    axes = (*kept, piece) if runs_along(term, variable) else (piece, *kept)
    partial = _stored(_reduce(combine, offset, part), axes, name)
    total = _reduce(combine, piece, partial.target.load(partial.address))
    if rest.attr:
        last = substitution({variable: index.shift(rest, piece.attr * length)})(term)
        total = make(COMBINERS[combine], "float", total, _reduce(combine, rest, last))
    return partial, total


def _stored(value: Expr, axes: tuple[Expr, ...], name: str) -> Map:
    shape = tuple(axis.attr for axis in axes)
    tensor = Tensor(name, shape, index.contiguous_strides(shape))
    return Map(tensor, axes, index.dot(axes, tensor.strides), value)
