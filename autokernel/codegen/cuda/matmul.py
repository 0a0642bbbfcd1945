"""A Product as a call of matmul.cuh, with a second kernel where the depth is split."""

import math
from typing import NamedTuple

from autokernel.backends.targets import Target
from autokernel.codegen.cuda.function import Shape
from autokernel.codegen.cuda.tiles import RESULT_PADDING, TilePrinter, source
from autokernel.codegen.gpu import library
from autokernel.codegen.gpu.contractions import as_reductions
from autokernel.codegen.gpu.function import Function, has_tensor_cores
from autokernel.codegen.gpu.splits import even_splits, padded
from autokernel.codegen.kernels import Map, Product
from autokernel.codegen.size import ceil_div
from autokernel.core.knob import Choices, Knob, knob


class _Tile(NamedTuple):
    rows: int
    width: int  # the columns of all products together
    warps_down: int
    warps_across: int


_TILES = {
    f"{tile.rows}x{tile.width}": tile
    for tile in (
        _Tile(128, 128, 2, 4),
        _Tile(128, 256, 2, 4),
        _Tile(64, 128, 2, 2),
        _Tile(128, 64, 2, 2),
        _Tile(64, 64, 2, 2),
        _Tile(32, 128, 1, 4),
        _Tile(32, 64, 1, 4),
        _Tile(16, 128, 1, 4),
        _Tile(16, 64, 1, 4),
        _Tile(16, 32, 1, 2),
    )
}
_MAX_UNTILED_ROWS = 4  # with so few, only the bandwidth counts
_OFFERED_TILES = 5
_MAX_FP32_TILE = 128 * 128
_LOAD_COST = 64  # of an element in a tile's edge, in multiplications
_MIN_SPLIT_DEPTH, _MAX_SPLITS = 256, 32


def knobs(kernel: Product, target: Target, is_alone: bool) -> list[Knob]:
    def cost(name: str) -> float:
        tile = _TILES[name]
        splits = _automatic_splits(kernel, tile, target)
        waves = math.ceil(_blocks(kernel, tile) * splits / target.multiprocessors)
        work = tile.rows * tile.width + _LOAD_COST * (tile.rows + tile.width)
        return waves * work * (kernel.depth.attr / splits + _MIN_SPLIT_DEPTH * (1 + (splits > 1)) / 2)

    dtype = kernel.left.attr.dtype
    fitting = [
        name
        for name, tile in _TILES.items()
        if (has_tensor_cores(dtype) or tile.rows * tile.width <= _MAX_FP32_TILE)
        and _result_bytes(tile) <= target.shared_bytes_per_block
    ]
    methods = ["dot"]
    if (fewest := min(kernel.row.attr, kernel.column.attr)) <= _MAX_UNTILED_ROWS:
        methods.insert(int(fewest > 1), "sums")
    if library.can_call(kernel) and not (is_alone and library.needs_no_epilogue(kernel)):
        methods.append("library")
    depths = (64, 32, 128) if dtype.itemsize == 2 else (32, 16, 64)
    splits = [count for count in (1, 2, 4, 8) if count * _MIN_SPLIT_DEPTH // 4 <= kernel.depth.attr]
    return [
        knob("method", "compute", methods),
        knob("tile", "compute", sorted(fitting, key=cost)[:_OFFERED_TILES]),
        knob(
            "block_depth",
            "memory",
            [min(depth, padded(kernel.depth.attr)) for depth in depths],
        ),
        knob("stages", "memory", (3, 4, 2)),
        knob("splits", "threading", ["auto", *splits * (len(splits) > 1)]),
    ]


def print_product(name: str, kernel: Product, choices: Choices, target: Target) -> list[Function | Map]:
    if choices["method"] == "sums":
        return [*as_reductions(kernel)]
    if choices["method"] == "library" and library.can_call(kernel):
        return library.print_calls(name, kernel)
    tile = _TILES[choices["tile"]]
    columns = tile.width // len(kernel.rights)
    left = source(kernel.left, kernel.row, kernel.depth)
    first = source(kernel.rights[0], kernel.column, kernel.depth)
    rights = [source(right, kernel.column, kernel.depth, first.along_depth) for right in kernel.rights]

    def stage_bytes(depth: int) -> int:
        return left.tile_bytes(tile.rows, depth) + len(rights) * first.tile_bytes(columns, depth)

    depth, stages = int(choices["block_depth"]), int(choices["stages"])
    while stages * stage_bytes(depth) > target.shared_bytes_per_block:
        depth, stages = (depth // 2, stages) if depth > 16 else (depth, stages - 1)
    wanted = _automatic_splits(kernel, tile, target) if choices["splits"] == "auto" else choices["splits"]
    splits = even_splits(math.ceil(kernel.depth.attr / depth), int(wanted))

    holes = {hole: f"sums[{product}][lane]" for product, hole in enumerate(kernel.results)}
    printer = TilePrinter(kernel, splits, "const auto& sums", holes)
    for label, operand in zip(("left", "right", "other_right"), (left, *rights), strict=False):
        printer.source(label, operand)
    plan = {
        "block_rows": tile.rows,
        "block_columns": columns,
        "block_depth": depth,
        "warps_down": tile.warps_down,
        "warps_across": tile.warps_across,
        "stages": stages,
        "splits": splits,
        "left_along_depth": left.along_depth,
        "right_along_depth": first.along_depth,
    }
    threads = target.warp_size * tile.warps_down * tile.warps_across
    shared_bytes = max(stages * stage_bytes(depth), _result_bytes(tile))
    return printer.define(name, "matmul", plan, Shape(_blocks(kernel, tile) * splits, threads, shared_bytes))


def _blocks(kernel: Product, tile: _Tile) -> int:
    across = ceil_div(kernel.column.attr, tile.width // len(kernel.rights))
    return kernel.batch.attr * ceil_div(kernel.row.attr, tile.rows) * across


def _result_bytes(tile: _Tile) -> int:
    return 4 * tile.rows * (tile.width + RESULT_PADDING)


def _automatic_splits(kernel: Product, tile: _Tile, target: Target) -> int:
    """Enough to give every multiprocessor eight warps."""
    warps = int(_blocks(kernel, tile)) * tile.warps_down * tile.warps_across
    return max(
        1, min(8 * target.multiprocessors // warps, int(kernel.depth.attr) // _MIN_SPLIT_DEPTH, _MAX_SPLITS)
    )
