"""What convolutions and pools share: where a window lies, and images as the sides of a product."""

from collections.abc import Sequence

from autokernel.codegen import index
from autokernel.codegen.expr import Expr
from autokernel.codegen.lowering.builder import Builder, Definition, Operand, Point, padded, per_axis


def window_point(
    point: Point, offsets: Point, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Expr]:
    """Where the element `offsets` of the window at `point` lies in the unpadded input."""
    axes = len(offsets)
    return [
        index.dot([position, offset], [step, spacing], -margin)
        for position, offset, step, margin, spacing in zip(
            point,
            offsets,
            per_axis(stride, axes),
            per_axis(padding, axes),
            per_axis(dilation, axes),
            strict=True,
        )
    ]


def padded_channels_last(
    builder: Builder, source: Operand, firsts: Sequence[int], extents: Sequence[int]
) -> Operand:
    """A copy of the pixels from `firsts` on, with zeros for those that lie outside the image."""

    def define(point: Point) -> Expr:
        place = [index.shift(position, first) for position, first in zip(point[1:-1], firsts, strict=True)]
        return padded(source, [point[0], point[-1], *place], 0.0)

    return builder.map(define, [source.shape[0], *extents, source.shape[1]], dtype=source.tensor.dtype)


def as_images(product: Operand, pixels: Sequence[int]) -> Definition:
    """Reads a product at (image, channel, ...). Its batches are groups, and its rows count `pixels`."""
    groups, _, columns = product.shape

    def define(point: Point) -> Expr:
        group, column = index.unflatten(point[1], [groups, columns])
        return product([group, index.dot([point[0], *point[2:]], index.contiguous_strides(pixels)), column])

    return define
