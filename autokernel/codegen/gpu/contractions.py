"""Contractions as a GPU wants them: operands read where they lie, and shared where they can be."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, make, var
from autokernel.codegen.fusion import inliner
from autokernel.codegen.gpu.maps import row_programs
from autokernel.codegen.kernels import (
    Attention,
    Contraction,
    Kernel,
    Lowered,
    Map,
    Pack,
    Product,
    Tensor,
    loads,
    reads,
)
from autokernel.codegen.rewrite import Lanes, substitution
from autokernel.codegen.size import varies

_MIN_RUN = 4  # adjacent elements, under which a copy is worth its pass
_MAX_FOLDED_ROWS = 128


def read_in_place(lowered: Lowered) -> Lowered:
    """Each Contraction as a Product or an Attention. Fusion then drops the copies that none of them reads."""
    producers: dict[Tensor, Map] = {}
    kernels: list[Kernel] = []
    for kernel in lowered.kernels:
        if isinstance(kernel, Pack):
            axes = kernel.batch, kernel.depth, kernel.column
            address = index.dot(axes, kernel.target.strides)
            kernel = Map(kernel.target, axes, address, kernel.body)
        if isinstance(kernel, Map):
            producers[kernel.target] = kernel
        kernels.append(_tiled(kernel, producers) if isinstance(kernel, Contraction) else kernel)
    return replace(lowered, kernels=tuple(kernels))


def _tiled(kernel: Contraction, producers: Mapping[Tensor, Map]) -> Product | Attention:
    target, batch, row, column = kernel.target, kernel.batch, kernel.row, kernel.column
    parts = kernel.segment, kernel.depth
    depth = var(kernel.segment.attr * kernel.depth.attr)
    point = index.unflatten(depth, [part.attr for part in parts])
    left = _source(substitution(dict(zip(parts, point, strict=True)))(kernel.left), (row, depth), producers)

    def unpacked(tensor: Tensor, *axes: Expr) -> Expr:
        return _source(tensor.load(index.dot([batch, *axes], tensor.strides)), axes, producers)

    if not (softmax := kernel.softmax):
        rights = (unpacked(kernel.right, depth, column),)
        return Product(
            target, batch, row, column, depth, left, rights, (kernel.result,), kernel.address, kernel.body
        )
    return Attention(
        *(target, batch, row, column, depth, softmax.key),
        queries=left,
        keys=unpacked(kernel.right, depth, softmax.key),
        values=unpacked(softmax.values, softmax.key, column),
        product=softmax.product,
        score=softmax.score,
        causal=softmax.causal,
        result=kernel.result,
        address=kernel.address,
        body=kernel.body,
    )


def _source(load: Expr, axes: Sequence[Expr], producers: Mapping[Tensor, Map]) -> Expr:
    """Follows copies back to the earliest tensor in which a tile over `axes` can be read in vectors."""
    chain = [load]
    while (producer := producers.get(chain[-1].attr)) and _only_copies(producer):
        chain.append(inliner(producer)(chain[-1]))
    earliest = chain[-1]
    is_contracted = earliest.attr.role == "computed" and earliest.attr not in producers
    if is_contracted and any(index.stride_along(earliest.args[0], axis) is None for axis in axes):
        return load  # the copy costs nothing as an epilogue, and leaves a plain matrix
    in_runs = [
        link for link in chain if any(Lanes(axis, _MIN_RUN).stride(link.args[0]) == 1 for axis in axes)
    ]
    return (in_runs or chain)[-1]


def _only_copies(kernel: Map) -> bool:
    return loads(kernel.body) == [kernel.body] and kernel.body.attr.dtype == kernel.target.dtype


def join_products(kernels: list[Kernel], outputs: Sequence[Tensor]) -> list[Kernel]:
    """A product that only another's epilogue reads, and that has the same left side, runs in its loop."""
    for first in kernels:
        readers = [reader for reader in kernels if first.target in reads(reader)]
        if not isinstance(first, Product) or first.target in outputs or len(readers) != 1:
            continue
        if isinstance(readers[0], Product) and (joined := _joined(first, readers[0])):
            rest = [joined if kernel is readers[0] else kernel for kernel in kernels if kernel is not first]
            return join_products(rest, outputs)
    return kernels


def _joined(first: Product, second: Product) -> Product | None:
    old, new = ((k.batch, k.row, k.column, k.depth) for k in (first, second))
    if len(first.rights + second.rights) > 2 or [v.attr for v in old] != [v.attr for v in new]:
        return None
    hole = make("hole", "float", *new[:3], attr="other_result")
    first = first.rewritten(substitution({first.results[0]: hole, **dict(zip(old, new, strict=True))}))
    use = first.target.load(first.address)
    uses = [load for load in loads(second.body, *second.operands) if load.attr is first.target]
    if first.left is not second.left or uses != [use]:
        return None
    body = substitution({use: first.body})(second.body)
    return replace(second, rights=second.rights + first.rights, results=(*second.results, hole), body=body)


def fold_groups(kernel: Product | Attention) -> Product | Attention:
    """Batches with few rows and one right side become one: grouped queries then read their keys once."""
    if (isinstance(kernel, Attention) and kernel.causal) or varies(kernel.row.attr):
        return kernel
    batches, rows = kernel.batch.attr, kernel.row.attr
    for group in range(min(batches, _MAX_FOLDED_ROWS // rows), 1, -1):
        if batches % group:
            continue
        batch, row = var(batches // group), var(group * rows)
        member, own_row = index.unflatten(row, [group, rows])
        rewrite = substitution({kernel.batch: index.dot([batch, member], [group, 1]), kernel.row: own_row})
        if all(row not in rewrite(operand).free for operand in kernel.operands[1:]):
            return replace(kernel.rewritten(rewrite), batch=batch, row=row)
    return kernel


def finish(kernel: Product | Attention, results: Mapping[Expr, Expr]) -> list[Map]:
    """The epilogue as Maps of its own, given an expression over (batch, row, column) for each hole."""
    axes = tuple(axis for axis in (kernel.batch, kernel.row, kernel.column) if axis.attr > 1)
    return row_programs(Map(kernel.target, axes, kernel.address, substitution(results)(kernel.body)))


def as_reductions(kernel: Product) -> list[Map]:
    """The product without matrix units, which one row leaves idle."""
    terms = [make("mul", "float", kernel.left, right) for right in kernel.rights]
    sums = [make("reduce", "float", kernel.depth, term, attr="sum") for term in terms]
    return finish(kernel, dict(zip(kernel.results, sums if kernel.depth.attr > 1 else terms, strict=True)))
