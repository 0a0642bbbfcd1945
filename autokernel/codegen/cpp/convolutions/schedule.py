"""The methods and blockings that the search may try for a convolution, ranked by a cycle model."""

import itertools
from dataclasses import dataclass, replace

from autokernel.codegen.convolution import Convolution
from autokernel.codegen.cpp.convolutions.planar import PLANAR, can_be_planar, lanes_used
from autokernel.codegen.cpp.convolutions.transforms import MOST_POINTS, Transform, phase_points, transform
from autokernel.codegen.cpp.schedule import SHARINGS, contraction_knobs, round_up, tile_name, tile_of
from autokernel.codegen.expr import var
from autokernel.codegen.rewrite import MAX_LANES
from autokernel.codegen.size import ceil_div
from autokernel.core.knob import DIRECT, Choices, Knob, knob

_CACHE_LINE = 16  # floats, as LINE in window.h
_RESULTS = (2, 4, 6)  # along an axis of a Winograd tile
_MAX_POINTS_IN_2D = 6  # the errors of the two axes multiply
_LONGEST_SPAN = 16  # a row of a tile must fit the registers
_MIN_CHANNELS = 8
_METHODS_OFFERED = 3  # beside the direct one
# Costs are in multiply-adds of one lane.
_COLD_WEIGHT = 7  # to read a weight from memory: in a model, none stays in cache until the next call
_EXPOSED = 0.3  # the part of the shorter of arithmetic and traffic that the longer does not hide
_TRANSFORM = 8  # for each axis, to take one value into or out of the transformed domain
_LAYOUT_PASS = 24  # to transpose one value through memory
_PLANAR_LOADS = 1.2  # its loads straddle cache lines
_WORTH_THE_ROUNDING = 0.9
_MAX_TILE_ROWS, _MAX_TILE_VECTORS = 8, 4
_SHARED_BATCH = 2
_MIN_BLOCK_ROWS = 24  # or a block waits for its weights


@dataclass(frozen=True)
class ConvolutionPlan:
    """The constants of convolution.h, winograd.h and depthwise.h."""

    transforms: tuple[Transform, Transform] | None
    tile_rows: int
    tile_vectors: int
    last_rows: int
    block_rows: int
    block_depth: int
    prefetch: bool
    sharing: str

    @property
    def points(self) -> int:
        return self.transforms[0].points * self.transforms[1].points if self.transforms else 1


def convolution_knobs(
    kernel: Convolution, prefix: str, weights_are_prepared: bool, shares_weights: bool
) -> list[Knob]:
    sharing = knob(prefix + "sharing", "threading", SHARINGS)
    prefetch = knob(prefix + "prefetch", "memory", ["on", "off"])
    if kernel.depthwise:
        width = kernel.across.results
        strips = [ceil_div(width, ceil_div(width, limit)) for limit in (8, 4, 12)]
        method = knob(prefix + "method", "compute", _with_planar(kernel, [DIRECT]))
        return [method, knob(prefix + "strip", "compute", strips), prefetch, sharing]
    methods = _methods(kernel) if weights_are_prepared else [DIRECT]
    if shares_weights and weights_are_prepared:  # every batch size must transform them alike
        methods = [_methods(replace(kernel, image=var(_SHARED_BATCH)))[0], DIRECT]
    as_product = replace(kernel, row=var(_rows(kernel, methods[0])))
    tiles = next(
        each.values for each in contraction_knobs(as_product, prefix, shares_weights) if each.kind == "tile"
    )
    # Shorter sums round less, which the transforms would magnify.
    depths = (512, 256, 128, 64) if methods[0] == DIRECT else (256, 128, 512, 64)
    return [
        knob(
            prefix + "method", "compute", _with_planar(kernel, methods) if weights_are_prepared else methods
        ),
        knob(prefix + "tile", "compute", sorted(tiles, key=_is_lopsided)),
        knob(prefix + "block_kb", "memory", [256, 512, 128, 1024]),
        knob(prefix + "block_depth", "memory", [min(limit, kernel.right.shape[1]) for limit in depths]),
        prefetch,
        sharing,
    ]


def convolution_plan(kernel: Convolution, prefix: str, choices: Choices) -> ConvolutionPlan:
    prefetch, sharing = choices[prefix + "prefetch"] == "on", choices[prefix + "sharing"]
    if kernel.depthwise:
        strip = int(choices[prefix + "strip"])
        return ConvolutionPlan(None, strip, 1, strip, strip, kernel.taps, prefetch, sharing)
    method = choices[prefix + "method"].replace(PLANAR, DIRECT)
    transforms, rows = _transforms(kernel, method), _rows(kernel, method)
    tile_rows, tile_vectors = tile_of(choices[prefix + "tile"])
    width = tile_vectors * MAX_LANES
    if transforms:
        row_floats = transforms[0].points * transforms[1].points * (kernel.channels + width)
    else:
        row_floats = kernel.channels * min(kernel.taps, kernel.down.stride * kernel.across.stride) + width
    limit = max(int(choices[prefix + "block_kb"]) * 256 // row_floats, _MIN_BLOCK_ROWS)
    return ConvolutionPlan(
        transforms=transforms,
        tile_rows=tile_rows,
        tile_vectors=tile_vectors,
        last_rows=rows % tile_rows or tile_rows,
        block_rows=round_up(ceil_div(rows, max(1, round(rows / limit))), tile_rows),
        block_depth=int(choices[prefix + "block_depth"]),
        prefetch=prefetch,
        sharing=sharing,
    )


def scratch_floats(kernel: Convolution, plan: ConvolutionPlan) -> int:
    sums = plan.block_rows * plan.tile_vectors * MAX_LANES
    if not plan.transforms:
        return sums
    return plan.points * (plan.block_rows * round_up(kernel.channels, _CACHE_LINE) + sums + 2 * _CACHE_LINE)


def _is_lopsided(tile: str) -> bool:
    """Each row takes an integer register, and each vector a load from L2 for every step of depth."""
    rows, vectors = tile_of(tile)
    return rows > _MAX_TILE_ROWS or vectors > _MAX_TILE_VECTORS


def _transforms(kernel: Convolution, method: str) -> tuple[Transform, Transform] | None:
    """A method other than the direct one is named for the results of its tile, as in "4x4"."""
    if method == DIRECT:
        return None
    high, broad = tile_of(method)
    down, across = kernel.down, kernel.across
    return transform(high, down.window, down.stride), transform(broad, across.window, across.stride)


def _rows(kernel: Convolution, method: str) -> int:
    """Of the product, for the example's batch. They steer the schedule only: it is right for any batch."""
    high, broad = (1, 1) if method == DIRECT else tile_of(method)
    return (
        int(kernel.image.attr) * ceil_div(kernel.down.results, high) * ceil_div(kernel.across.results, broad)
    )


def _methods(kernel: Convolution) -> list[str]:
    axes = kernel.down, kernel.across
    if kernel.batch.attr > 1 or kernel.channels < _MIN_CHANNELS or any(a.dilation > 1 for a in axes):
        return [DIRECT]
    overlapping = [axis.window > axis.stride and axis.results > 1 for axis in axes]
    most = _MAX_POINTS_IN_2D if all(overlapping) else MOST_POINTS
    sizes = [
        [
            results
            for results in (_RESULTS if overlaps else [1])
            if phase_points(results, axis.window, axis.stride) <= most
            and (results - 1) * axis.stride + axis.window <= _LONGEST_SPAN
        ]
        for axis, overlaps in zip(axes, overlapping, strict=True)
    ]
    tiles = [tile_name(high, broad) for high, broad in itertools.product(*sizes) if high * broad > 1]
    best = sorted(tiles, key=lambda method: _cost(kernel, method))[:_METHODS_OFFERED]
    return sorted([DIRECT, *best], key=lambda method: _cost(kernel, method))


def _with_planar(kernel: Convolution, methods: list[str]) -> list[str]:
    """Between channels-first images, the other `methods` pay for two changes of layout."""
    if not can_be_planar(kernel):
        return methods
    # At a batch of its own, so that every batch size packs the weights alike.
    kernel = replace(kernel, image=var(_SHARED_BATCH))
    inputs = kernel.column.attr if kernel.depthwise else kernel.channels
    passes = _LAYOUT_PASS * _rows(kernel, DIRECT) * (inputs + kernel.column.attr)
    is_first = _PLANAR_LOADS * _cost(kernel, DIRECT) / lanes_used(kernel) < _cost(kernel, methods[0]) + passes
    return [PLANAR, *methods] if is_first else [*methods, PLANAR]


def _cost(kernel: Convolution, method: str) -> float:
    transforms, rows = _transforms(kernel, method), _rows(kernel, method)
    products = transforms[0].points * transforms[1].points if transforms else kernel.taps
    weights = products * kernel.channels * kernel.column.attr
    shorter, longer = sorted([rows * weights, _COLD_WEIGHT * weights])
    cost = longer + _EXPOSED * shorter
    if not transforms:
        return _WORTH_THE_ROUNDING * cost
    passes = sum(each.points > 1 for each in transforms)
    return cost + _TRANSFORM * passes * rows * products * (kernel.channels + kernel.column.attr)
