"""Products of one input with several weights, such as queries, keys and values, as one wider product."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, branch, const, make, var
from autokernel.codegen.kernels import Kernel, Map, Product, Tensor
from autokernel.codegen.rewrite import Rewriter, substitution
from autokernel.codegen.size import varies


def widen_products(kernels: list[Kernel], outputs: Sequence[Tensor]) -> list[Kernel]:
    """The weights are joined when they are prepared. Readers find each result in its range of columns."""
    layers = [k for k in kernels if isinstance(k, Product) and _is_layer(k)]
    for first in layers:
        siblings = [other for other in layers if _are_siblings(first, other)]
        results = [each for each in siblings if each.target in outputs]
        if len(siblings) > max(1, len(results)):
            joined, redirect = _widened(siblings)
            joined += [_copied_out(each, redirect) for each in results]
            others = (
                [k.rewritten(redirect)] if k not in siblings else joined * (k is first) for k in kernels
            )
            return widen_products([kernel for part in others for kernel in part], outputs)
    return kernels


def _copied_out(layer: Product, redirect: Rewriter) -> Map:
    axes = tuple(axis for axis in (layer.row, layer.column) if axis.attr > 1)
    return Map(layer.target, axes, layer.address, redirect(layer.target.load(layer.address)))


def _bias(kernel: Product) -> Expr | None:
    if kernel.body.op != "add" or kernel.body.args[0] is not kernel.results[0]:
        return None
    bias = kernel.body.args[1]
    fits = bias.op == "load" and (bias.attr.role, bias.attr.dtype) == ("weight", kernel.left.attr.dtype)
    return bias if fits and bias.free == {kernel.column} else None


def _is_layer(kernel: Product) -> bool:
    return (
        kernel.batch.attr == len(kernel.rights) == 1
        and kernel.rights[0].attr.role == "weight"
        and not varies(kernel.column.attr, kernel.depth.attr)
        and kernel.address is index.dot([kernel.row, kernel.column], [kernel.column.attr, 1])
        and bool(kernel.body is kernel.results[0] or _bias(kernel))
    )


def _are_siblings(first: Product, other: Product) -> bool:
    def traits(kernel: Product) -> tuple[object, ...]:
        return kernel.row.attr, kernel.depth.attr, kernel.target.dtype

    rename = substitution({other.row: first.row, other.depth: first.depth})
    return traits(first) == traits(other) and rename(other.left) is first.left


def _widened(siblings: Sequence[Product]) -> tuple[list[Kernel], Rewriter]:
    first = siblings[0]
    *starts, width = 0, *itertools.accumulate(each.column.attr for each in siblings)
    row, column, depth = first.row, var(width), first.depth
    kernels: list[Kernel] = []

    def tensor(suffix: str, axes: Sequence[Expr], like: Tensor) -> tuple[Tensor, Expr]:
        shape = tuple(axis.attr for axis in axes)
        made = Tensor(f"{first.target.name}_{suffix}", shape, index.contiguous_strides(shape), like.dtype)
        return made, index.dot(axes, made.strides)

    def side_by_side(suffix: str, parts: Sequence[Expr], *axes: Expr) -> Expr:
        *leading, body = (
            substitution({each.column: index.shift(column, -start), each.depth: depth})(part)
            for each, start, part in zip(siblings, starts, parts, strict=True)
        )
        for part, end in reversed(list(zip(leading, starts[1:], strict=True))):
            body = branch(index.below(column, end), part, body)
        target, address = tensor(suffix, axes, first.left.attr)
        kernels.append(Map(target, axes, address, body))
        return target.load(address)

    right = side_by_side("weights", [each.rights[0] for each in siblings], column, depth)
    body = result = make("hole", "float", first.batch, row, column, attr="result")
    if any(map(_bias, siblings)):
        biases = [_bias(each) or const(0, "float") for each in siblings]
        body = make("add", "float", result, side_by_side("biases", biases, column))
    target, address = tensor("wide", (row, column), first.target)
    changes = {"target": target, "column": column, "address": address, "body": body}
    kernels.append(replace(first, rights=(right,), results=(result,), **changes))  # type: ignore[arg-type]
    places = {each.target: (each.column.attr, start) for each, start in zip(siblings, starts, strict=True)}

    def redirect(expr: Expr) -> Expr:
        if expr.op != "load" or expr.attr not in places:
            return expr
        columns, start = places[expr.attr]
        return target.load(index.dot(index.unflatten(expr.args[0], [row.attr, columns]), [width, 1], start))

    return kernels, Rewriter(redirect)
