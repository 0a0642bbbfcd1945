"""Decides which tensors ever reach memory: the rest are inlined into readers or become epilogues."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, reductions, var, walk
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
    varies_in_size,
)
from autokernel.codegen.rewrite import Rewriter, substitution

# What may be computed more than once so as not to be stored: no arithmetic, cheap arithmetic, or any.
Recompute = Literal["nothing", "cheap", "all"]

_FREE_OPS = index.INDEX_OPS | {"load", "const"}
_CHEAP_OPS = _FREE_OPS | {
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "cast",
    "where",
    "maximum",
    "minimum",
    "not",
    "and",
    "or",
}
_MAX_REPEATS = 4
_MAX_NODES = 300  # beyond this, inlining only slows the compiler


def fuse(lowered: Lowered, recompute: Recompute) -> list[Kernel]:
    constants = constant_tensors(lowered.kernels, lowered.outputs)
    epilogues = _after_contractions(lowered.kernels)
    products = {kernel.target for kernel in lowered.kernels if isinstance(kernel, Contraction)}
    kept: list[Kernel] = []
    for kernel in reversed(lowered.kernels):
        readers = [reader for reader in kept if kernel.target in reads(reader)]
        if kernel.target not in lowered.outputs:
            if not readers:
                continue
            # An epilogue stores its result in place of the product, so to repeat it saves no pass.
            level = "nothing" if kernel.target in epilogues else recompute
            if (
                isinstance(kernel, Map)
                and not _turns_for_a_reduction(kernel, readers, products)
                and _should_inline(kernel, readers, level, kernel.target in constants)
            ):
                kept = [_inline(kernel, reader) if reader in readers else reader for reader in kept]
                continue
        kept.insert(0, kernel)
    return _write_outputs_directly(_fuse_epilogues(kept), lowered.outputs)


def constant_tensors(kernels: Sequence[Kernel], outputs: Sequence[Tensor]) -> set[Tensor]:
    """The targets that depend on weights alone, and so can be prepared."""
    constants: set[Tensor] = set()
    for kernel in kernels:
        is_fixed = all(t.role == "weight" or t in constants for t in reads(kernel))
        if is_fixed and kernel.target not in outputs and not varies_in_size(kernel):
            constants.add(kernel.target)
    return constants


def _after_contractions(kernels: Sequence[Kernel]) -> set[Tensor]:
    """The results of contractions, and what follows from them element by element with no reduction's help."""
    found: set[Tensor] = set()
    reduced: set[Tensor] = set()
    for kernel in kernels:
        sources = reads(kernel)
        if isinstance(kernel, Contraction):
            found.add(kernel.target)
        elif not reduced.isdisjoint(sources) or reductions(kernel.body):
            reduced.add(kernel.target)
        elif any(source in found and source.size == kernel.target.size for source in sources):
            found.add(kernel.target)
    return found


def inliner(producer: Map) -> Rewriter:
    def inline(expr: Expr) -> Expr:
        if expr.op != "load" or expr.attr is not producer.target:
            return expr
        point = index.unflatten(expr.args[0], [axis.attr for axis in producer.axes])
        return substitution(dict(zip(producer.axes, point, strict=True)))(producer.body)

    return Rewriter(inline)


def _inline(producer: Map, reader: Kernel) -> Kernel:
    inline = inliner(producer)
    reader = reader.rewritten(inline)
    return replace(reader, left=inline(reader.left)) if isinstance(reader, Contraction) else reader


def _should_inline(producer: Map, readers: list[Kernel], recompute: Recompute, is_constant: bool) -> bool:
    for reader in readers:
        if isinstance(reader, Contraction):
            left = inliner(producer)(reader.left)
            if left.op != "load" or (
                reader.depth.attr > 1 and index.stride_along(left.args[0], reader.depth) != 1
            ):
                return False
        if isinstance(reader, Product | Attention) and producer.target in (o.attr for o in reader.operands):
            return False
        if sum(1 for _ in walk(*(expr for expr, _ in reader.nests))) > _MAX_NODES:
            return False
    ops = {expr.op for expr in walk(producer.body)}
    uses = [use for reader in readers for use in _uses(reader, producer.target)]
    repeats = sum(count for count, _ in uses) / producer.target.size
    if repeats <= 1:
        # A reduction needs the vector loops of a Map, and cannot be hoisted out of a branch.
        return "reduce" not in ops or (
            all(isinstance(r, Map) and r.body.kind != "int" for r in readers) and not any(g for _, g in uses)
        )
    if is_constant and repeats > _MAX_REPEATS and not _copies_in_order(producer):
        return False
    if ops <= _FREE_OPS:
        return True
    sources = [load for load in loads(producer.body) if load.free]
    if ops <= _CHEAP_OPS and len(sources) == 1 and all(isinstance(r, Attention) for r in readers):
        return True  # a bool mask is read as it is, not as the floats that PyTorch makes of it
    allowed = {"nothing": False, "cheap": ops <= _CHEAP_OPS, "all": "reduce" not in ops}[recompute]
    return allowed and repeats <= _MAX_REPEATS


def _turns_for_a_reduction(kernel: Map, readers: list[Kernel], products: set[Tensor]) -> bool:
    """Whether it transposes a product for a reduction. An epilogue does that in registers, with no gather."""
    sources = [load for load in loads(kernel.body) if load.attr in products]
    return (
        len(sources) == 1
        and sources[0].attr.size == kernel.target.size > 1
        and index.stride_along(sources[0].args[0], kernel.axes[-1]) != 1
        and any(reductions(reader.body) for reader in readers)
    )


def _copies_in_order(kernel: Map) -> bool:
    return kernel.body.op == "load" and kernel.body.args[0] is kernel.address


def _uses(kernel: Kernel, tensor: Tensor) -> list[tuple[int, bool]]:
    """For each load of `tensor`: how often it runs after hoisting, and whether it is in a branch."""
    uses: list[tuple[int, bool]] = []
    seen: set[object] = set()

    def visit(expr: Expr, loops: tuple[tuple[Expr, ...], ...], guarded: bool) -> None:
        while loops and expr.free.isdisjoint(loops[-1]):
            loops = loops[:-1]
        if (expr, loops, guarded) in seen:
            return
        seen.add((expr, loops, guarded))
        if expr.op == "load" and expr.attr is tensor:
            uses.append((math.prod(variable.attr for loop in loops for variable in loop), guarded))
        for arg in expr.args:
            visit(
                arg, (*loops, expr.args[:1]) if expr.op == "reduce" else loops, guarded or expr.op == "branch"
            )

    for expr, loops in kernel.nests:
        visit(expr, loops, False)
    return uses


def _write_outputs_directly(kernels: list[Kernel], outputs: Sequence[Tensor]) -> list[Kernel]:
    """An output that merely copies a stored tensor takes that tensor's place."""
    for copy in kernels:
        if not (isinstance(copy, Map) and copy.target in outputs and _copies_in_order(copy)):
            continue
        source = copy.body.attr
        alike = (source.size, source.dtype) == (copy.target.size, copy.target.dtype)
        if alike and source.role == "computed" and source not in outputs:
            renamed = [_rename(kernel, source, copy.target) for kernel in kernels if kernel is not copy]
            return _write_outputs_directly(renamed, outputs)
    return kernels


def _rename(kernel: Kernel, old: Tensor, new: Tensor) -> Kernel:
    rename = Rewriter(lambda expr: new.load(expr.args[0]) if expr.op == "load" and expr.attr is old else expr)
    kernel = replace(kernel.rewritten(rename), target=new if kernel.target is old else kernel.target)
    return replace(kernel, left=rename(kernel.left)) if isinstance(kernel, Contraction) else kernel


def _fuse_epilogues(kernels: list[Kernel]) -> list[Kernel]:
    """A Map that alone reads a contraction's result, each element once, runs inside the contraction."""
    for producer in reversed(kernels.copy()):
        readers = [reader for reader in kernels if producer.target in reads(reader)]
        if isinstance(producer, Map | Pack) or len(readers) != 1 or not isinstance(readers[0], Map):
            continue
        if fused := _with_epilogue(producer, readers[0]):
            kernels = [
                fused if kernel is readers[0] else kernel for kernel in kernels if kernel is not producer
            ]
    return kernels


def _with_epilogue(producer: Contraction | Product | Attention, reader: Map) -> Kernel | None:
    reader = split_axes(reader, producer.target)
    uses = [load for load in loads(reader.body) if load.attr is producer.target]
    if len(uses) != 1 or not reader.target.dtype.is_floating_point:
        return None
    strides = [index.stride_along(uses[0].args[0], axis) or 0 for axis in reader.axes]
    extents = [axis.attr for axis in reader.axes]
    if (
        reductions(reader.body)
        or reader.target.size != producer.target.size
        or not index.is_dense(extents, strides)
        or uses[0].args[0] is not index.dot(reader.axes, strides)
    ):
        return None
    point = index.unflatten(producer.address, extents, strides)
    rewrite = substitution({uses[0]: producer.body, **dict(zip(reader.axes, point, strict=True))})
    return replace(producer, target=reader.target, address=rewrite(reader.address), body=rewrite(reader.body))


def split_axes(kernel: Map, tensor: Tensor) -> Map:
    """Splits each axis that an address in `tensor` divides, so that the address becomes affine."""
    for atom in walk(*(load.args[0] for load in loads(kernel.body) if load.attr is tensor)):
        if (
            atom.op in ("floordiv", "mod")
            and (axis := atom.args[0]) in kernel.axes
            and axis.attr % atom.attr == 0
        ):
            parts = var(axis.attr // atom.attr), var(atom.attr)
            rewrite = substitution({axis: index.dot(parts, [atom.attr, 1])})
            axes = tuple(part for old in kernel.axes for part in (parts if old is axis else [old]))
            return split_axes(Map(kernel.target, axes, rewrite(kernel.address), rewrite(kernel.body)), tensor)
    return kernel
