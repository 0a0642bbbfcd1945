"""Finds, from a mask's values, where each row of an attention may stop."""

from dataclasses import replace

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, cast, const, make, var, walk
from autokernel.codegen.gpu.maps import row_programs
from autokernel.codegen.kernels import Attention, Map, Tensor
from autokernel.codegen.rewrite import substitution

_HIDDEN = -1e30  # beside any greater bias, a key with this one has no weight at all
_MAX_KEYS = 2**24  # positions are compared in fp32


def mask_of(kernel: Attention) -> Expr | None:
    """The bias that the scaled products get from an addition or a fill, if nothing else happens to them."""
    score = kernel.score
    scaled = [arg for arg in score.args if kernel.product in walk(arg)]
    if score.op not in ("add", "where") or len(scaled) != 1 or scale_of(scaled[0], kernel.product) is None:
        return None
    bias = substitution({scaled[0]: const(0, "float")})(score)
    return bias if kernel.key in bias.free and not kernel.causal and kernel.key.attr <= _MAX_KEYS else None


def scale_of(score: Expr, product: Expr) -> float | None:
    """The factor, if `score` is `product` times a moderate positive constant."""
    if score is product:
        return 1.0
    if score.op not in ("mul", "div") or score.args[0] is not product or score.args[1].op != "const":
        return None
    constant = score.args[1].attr
    return (constant if score.op == "mul" else 1 / constant) if 1e-6 < constant < 1e6 else None


def with_visible_keys(kernel: Attention, mask: Expr) -> tuple[list[Map], Attention]:
    """Kernels that find each row's last key that is not hidden, once for all the heads that share it."""
    batches, key = kernel.batch.attr, kernel.key
    for heads in (count for count in range(batches, 0, -1) if batches % count == 0):
        group, head = var(batches // heads), var(heads)
        shared = substitution({kernel.batch: index.dot([group, head], [heads, 1])})(mask)
        if head not in shared.free:
            break
    zero, everything = const(0, "float"), const(key.attr, "float")
    is_hidden = make("le", "bool", shared, const(_HIDDEN, "float"))
    reach = make("where", "float", is_hidden, zero, cast(index.shift(key, 1), "float"))
    last = make("reduce", "float", key, reach, attr="max")
    # If a finite bias hides every key, they all have equal weights.
    body = make("where", "float", make("eq", "bool", last, zero), everything, last)
    axes = tuple(axis for axis in (group, kernel.row) if axis in shared.free)
    shape = tuple(axis.attr for axis in axes)
    tensor = Tensor(f"{kernel.target.name}_visible", shape, index.contiguous_strides(shape))
    address = index.dot(axes, tensor.strides)
    visible = tensor.load(substitution({group: index.floordiv(kernel.batch, heads)})(address))
    return row_programs(Map(tensor, axes, address, body)), replace(kernel, visible=visible)
