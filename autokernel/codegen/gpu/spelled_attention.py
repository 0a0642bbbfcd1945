"""Recognises a product, a softmax and a second product as attention, which stores no scores."""

from collections.abc import Sequence

from autokernel.codegen.expr import Expr, make, reductions
from autokernel.codegen.fusion import inliner
from autokernel.codegen.kernels import Attention, Kernel, Map, Product, Tensor, loads, reads
from autokernel.codegen.rewrite import substitution
from autokernel.codegen.size import varies

_MAX_HEAD = 128  # the tiles of larger ones do not fit every GPU in every type


def find_attention(kernels: list[Kernel], outputs: Sequence[Tensor]) -> list[Kernel]:
    def sole_reader(kernel: Kernel) -> Kernel | None:
        readers = [reader for reader in kernels if kernel.target in reads(reader)]
        return readers[0] if len(readers) == 1 and kernel.target not in outputs else None

    for first in kernels:
        if (
            isinstance(first, Product)
            and isinstance(softmax := sole_reader(first), Map)
            and isinstance(second := sole_reader(softmax), Product)
            and (attention := _attention(first, softmax, second))
        ):
            rest = [attention if k is second else k for k in kernels if k is not first and k is not softmax]
            return find_attention(rest, outputs)
    return kernels


def _attention(first: Product, softmax: Map, second: Product) -> Attention | None:
    old, new = (first.batch, first.row, first.column), (second.batch, second.row, second.depth)
    uses = [load for load in loads(second.body, *second.rights) if load.attr is softmax.target]
    if (
        uses
        or len(first.rights + second.rights) > 2
        or [axis.attr for axis in old] != [axis.attr for axis in new]
        or first.left.attr.dtype != second.left.attr.dtype
        or max(first.depth.attr, second.column.attr) > _MAX_HEAD
        or varies(first.depth.attr, second.column.attr)
        or not (score := _softmax_of(inliner(softmax)(second.left), second.depth))
    ):
        return None
    product = make("hole", "float", *new, attr="product")
    first = first.rewritten(substitution({first.results[0]: product, **dict(zip(old, new, strict=True))}))
    score = substitution({first.target.load(first.address): first.body})(score)
    if reductions(score) or any(load.attr is first.target for load in loads(score)):
        return None
    return Attention(
        *(second.target, second.batch, second.row, second.column, first.depth, second.depth),
        queries=first.left,
        keys=first.rights[0],
        values=second.rights[0],
        product=product,
        score=score,
        causal=False,
        result=second.results[0],
        address=second.address,
        body=second.body,
        empty_is_nan=True,
    )


def _softmax_of(weight: Expr, key: Expr) -> Expr | None:
    """The score, if `weight` is its softmax along `key`."""

    def reduces(reduction: Expr, combine: str, term: Expr) -> bool:
        if (reduction.op, reduction.attr) != ("reduce", combine) or key in reduction.free:
            return False
        variable, own = reduction.args
        return variable.attr == key.attr and substitution({variable: key})(own) is term

    if weight.op != "div" or (exponential := weight.args[0]).op != "exp" or exponential.args[0].op != "sub":
        return None
    score, greatest = exponential.args[0].args
    return score if reduces(greatest, "max", score) and reduces(weight.args[1], "sum", exponential) else None
