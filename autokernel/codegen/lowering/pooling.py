"""Pooling over windows of any number of axes."""

import math
from collections.abc import Sequence

from autokernel.codegen import index
from autokernel.codegen.expr import IDENTITIES, Expr, branch, const, var
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    Point,
    Result,
    padded,
    per_axis,
    require,
    require_fixed,
    rule,
)
from autokernel.codegen.lowering.pointwise import apply
from autokernel.codegen.lowering.reductions import reduce
from autokernel.codegen.lowering.windows import window_point


def _pool(
    builder: Builder,
    source: Operand,
    combine: str,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Definition:
    require(source.kind == "float", "pooling of integers")
    rank = len(window)
    margins = per_axis(padding, rank)
    if margins[-1] and source.strides[-1] == 1 and not builder.for_gpu:
        # Vectors would cross the border, so it is tested once for each element and not for each window.
        source, margins = _with_margins(builder, source, margins, IDENTITIES[combine]), [0] * rank

    def define(point: Point) -> Expr:
        offsets = [var(extent) for extent in window]
        place = [*point[:-rank], *window_point(point[-rank:], offsets, stride, margins, dilation)]
        return reduce(combine, offsets, padded(source, place, IDENTITIES[combine]))

    return define


def _with_margins(builder: Builder, source: Operand, margins: Sequence[int], fill: float) -> Operand:
    margins = [*[0] * (len(source.shape) - len(margins)), *margins]
    return builder.map(
        lambda point: padded(source, [index.shift(p, -m) for p, m in zip(point, margins, strict=True)], fill),
        [size + 2 * margin for size, margin in zip(source.shape, margins, strict=True)],
    )


def _max_pool(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices")
    def lower(
        builder: Builder,
        result: Result,
        source: Operand,
        size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> Definition:
        return _pool(builder, source, "max", per_axis(size, rank), stride or size, padding, dilation)


def _average_pool(rank: int) -> None:
    @rule(f"avg_pool{rank}d")
    def lower(
        builder: Builder,
        result: Result,
        source: Operand,
        size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
    ) -> Definition:
        window, margins = per_axis(size, rank), per_axis(padding, rank)
        total = _pool(builder, source, "sum", window, stride or size, margins, (1,))
        if divisor or not (ceil_mode or (any(margins) and not count_include_pad)):
            return lambda point: apply("div", total(point), divisor or math.prod(window))

        def count(point: Point) -> Expr:
            offsets, counted, zero = [var(extent) for extent in window], const(1, "float"), const(0, "float")
            place = window_point(point, offsets, stride or size, margins, (1,))
            for position, extent, margin in zip(place, source.shape[-rank:], margins, strict=True):
                reach = margin if count_include_pad else 0
                inside = branch(index.below(position, extent + reach), counted, zero)
                counted = branch(index.below(position, -reach), zero, inside)
            return reduce("sum", offsets, counted)

        counts = builder.map(count, result.shape[-rank:])
        return lambda point: apply("div", total(point), counts(point))


def _adaptive_pool(name: str, combine: str, rank: int) -> None:
    @rule(name)
    def lower(builder: Builder, result: Result, source: Operand, _size: Sequence[int]) -> Definition:
        require(source.kind == "float", "pooling of integers")
        require_fixed([*source.shape[-rank:], *result.shape[-rank:]], "adaptive pooling")
        sizes = list(zip(source.shape[-rank:], result.shape[-rank:], strict=True))

        def over_windows(pixel: Point, term: Definition) -> Expr:
            offsets = [var(_longest_window(*pair)) for pair in sizes]
            spans = [_adaptive_span(position, *pair) for position, pair in zip(pixel, sizes, strict=True)]
            place = [index.dot([start, at], [1, 1]) for (start, _), at in zip(spans, offsets, strict=True)]
            value = term(place)
            for position, (_, end) in zip(place, spans, strict=True):
                inside = index.below(index.dot([position, end], [1, -1]), 0)
                value = branch(inside, value, const(IDENTITIES[combine], "float"))
            return reduce(combine, offsets, value)

        def pooled(point: Point) -> Expr:
            return over_windows(point[-rank:], lambda place: source([*point[:-rank], *place]))

        if combine == "max":
            return pooled
        counts = builder.map(
            lambda pixel: over_windows(pixel, lambda _: const(1, "float")), result.shape[-rank:]
        )
        return lambda point: apply("div", pooled(point), counts(point))


def _adaptive_span(position: Expr, inputs: int, outputs: int) -> tuple[Expr, Expr]:
    start, end = (index.dot([position], [inputs], offset) for offset in (0, inputs + outputs - 1))
    return index.floordiv(start, outputs), index.floordiv(end, outputs)


def _longest_window(inputs: int, outputs: int) -> int:
    return max(-(-(at + 1) * inputs // outputs) - at * inputs // outputs for at in range(outputs))


for _rank in (2, 3):  # PyTorch pools one axis as two
    _max_pool(_rank)
    _average_pool(_rank)
    _adaptive_pool(f"adaptive_max_pool{_rank}d", "max", _rank)
    _adaptive_pool(f"_adaptive_avg_pool{_rank}d", "sum", _rank)
