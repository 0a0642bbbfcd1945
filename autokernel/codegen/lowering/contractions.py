"""Matrix products, each a Contraction on a packed right side."""

from collections.abc import Callable
from dataclasses import replace

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, make, var
from autokernel.codegen.kernels import Contraction, Pack, Phases, Softmax, Tensor
from autokernel.codegen.lowering.builder import Builder, Definition, Operand, Point, Result, require, rule
from autokernel.codegen.lowering.pointwise import apply


def pack(builder: Builder, shape: tuple[int, int, int], value: Callable[[Expr, Expr, Expr], Expr]) -> Tensor:
    batch, depth, column = map(var, shape)
    load = value(batch, depth, column)
    target = builder.tensor(shape, dtype=load.attr.dtype).tensor
    builder.kernels.append(Pack(target, batch, depth, column, load))
    return target


def contract(
    builder: Builder,
    shape: tuple[int, int, int],
    left: Callable[[Expr, Expr, Expr], Expr],
    right: Tensor,
    run: int,
    softmax: Callable[[Expr, Expr], Softmax] | None = None,
    phases: Callable[[Expr, Expr], Phases] | None = None,
) -> Operand:
    """The product of shape (batches, rows, columns). left(batch, row, k) is contiguous in runs of `run`.

    `softmax` gets the variables of the batch and the row, and `phases` those of the row and the segment.
    """
    result = builder.tensor(shape, dtype=right.dtype)
    batch, row, column = point = [var(size) for size in shape]
    segment, depth = var(right.shape[1] // run), var(run)
    hole = make("hole", "float", batch, row, column, attr="result")
    kernel = Contraction(
        target=result.tensor,
        batch=batch,
        row=row,
        column=column,
        segment=segment,
        depth=depth,
        left=left(batch, row, index.dot([segment, depth], [run, 1])),
        right=right,
        result=hole,
        address=index.dot(point, result.strides),
        body=hole,
        softmax=softmax and softmax(batch, row),
        phases=phases and phases(row, segment),
    )
    builder.kernels.append(kernel)
    return result


@rule("mm", "bmm")
def _product(builder: Builder, result: Result, left: Operand, right: Operand) -> Operand:
    require(result.dtype.is_floating_point, f"products of {result.dtype}")
    batches, rows, columns = (1, *result.shape)[-3:]
    depth = left.shape[-1]
    # The scheduler drops this copy where the rows can be read in place.
    staged = builder.map(left, left.shape, dtype=result.dtype)
    packed = pack(builder, (batches, depth, columns), lambda *point: right(point))
    product = contract(builder, (batches, rows, columns), lambda *point: staged(point), packed, depth)
    return replace(product, shape=tuple(result.shape), strides=product.strides[-result.ndim :])


@rule("addmm", "baddbmm")
def _biased_product(
    builder: Builder,
    result: Result,
    bias: Operand,
    left: Operand,
    right: Operand,
    beta: float = 1,
    alpha: float = 1,
) -> Definition:
    product = _product(builder, result, left, right)

    def scaled(value: Expr, factor: float) -> Expr:
        return value if factor == 1 else apply("mul", value, factor)

    def define(point: Point) -> Expr:
        term = scaled(product(point), alpha)
        return apply("add", term, scaled(bias(point), beta)) if beta else term

    return define
