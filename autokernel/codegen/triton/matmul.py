"""A Product as a pipelined loop of tl.dot with its epilogue, and a second kernel where the depth is split."""

import math
from contextlib import nullcontext
from typing import NamedTuple

from autokernel.backends.targets import Target
from autokernel.codegen.expr import var, walk
from autokernel.codegen.gpu import library
from autokernel.codegen.gpu.contractions import as_reductions
from autokernel.codegen.gpu.function import Function, has_tensor_cores
from autokernel.codegen.gpu.splits import MIN_DOT, Partials, even_splits, padded
from autokernel.codegen.kernels import Map, Product, loads
from autokernel.codegen.rewrite import substitution
from autokernel.codegen.size import ceil_div, varies
from autokernel.codegen.triton.function import (
    KernelWriter,
    digits,
    dot_precision,
    shared_room,
)
from autokernel.codegen.triton.values import ACROSS, DOWN, scaled
from autokernel.core.knob import Choices, Knob, knob

# Rows, and the columns of all of a kernel's products together.
_TILES = (
    *((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64)),
    *((32, 128), (64, 32), (32, 64), (32, 32), (16, 128), (16, 64), (16, 32)),
)
_OFFERED_TILES = 5
_SHARING_TILE = 128 * 128  # the largest of which a multiprocessor can hold two
_MAX_UNTILED_ROWS = 4
_LOAD_COST = 64  # of an element in a tile's edge, in multiplications
_MIN_SPLIT_DEPTH, _MAX_SPLITS = 512, 16
_SPLIT_COST, _EPILOGUE_COST = 512, 1024  # in steps of the depth


class _Plan(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int
    splits: int
    group: int  # row blocks that go through the columns together, to share them in L2
    is_persistent: bool


def knobs(kernel: Product, target: Target, is_alone: bool) -> list[Knob]:
    tiles = _ranked_tiles(kernel, target)[:_OFFERED_TILES]
    methods = ["dot"]
    if (fewest := min(kernel.row.attr, kernel.column.attr)) <= _MAX_UNTILED_ROWS:
        methods.insert(int(fewest > 1), "sums")
    if library.can_call(kernel) and not (is_alone and library.needs_no_epilogue(kernel)):
        methods.append("library")
    depths = (64, 128, 32) if kernel.left.attr.dtype.itemsize == 2 else (32, 64, 16)
    if tiles[0][0] <= 32:  # bound by memory: keep more of it in flight
        depths = (2 * depths[0], 4 * depths[0], depths[0])
    splits = [count for count in (1, 2, 4, 8) if count * 64 <= kernel.depth.attr]
    shares = tiles[0][0] * tiles[0][1] * len(kernel.rights) == _SHARING_TILE
    stages = (3, 4, 5, 2) if shares else (4, 3, 5, 2)  # with three, two programs fit a multiprocessor
    has_waves = _programs(kernel, *tiles[-1]) > target.multiprocessors
    is_fixed = not varies(kernel.batch.attr, kernel.row.attr, kernel.column.attr)
    return [
        knob("method", "compute", methods),
        knob("tile", "compute", [f"{rows}x{columns}" for rows, columns in tiles]),
        knob("block_depth", "memory", [min(depth, padded(kernel.depth.attr)) for depth in depths]),
        knob("stages", "memory", stages if target.is_nvidia else (2, 1)),
        knob("warps", "threading", ("auto", 8, 4)),
        knob("splits", "threading", ["auto", *splits * (len(splits) > 1)]),
        knob("swizzle", "memory", [8, *[1, 16, 4] * has_waves]),
        knob("persistent", "threading", ["no", *["yes"] * (has_waves and is_fixed)]),
    ]


def print_product(name: str, kernel: Product, choices: Choices, target: Target) -> list[Function | Map]:
    if choices["method"] == "sums":
        return [*as_reductions(kernel)]
    if choices["method"] == "library" and library.can_call(kernel):
        return library.print_calls(name, kernel)
    plan = _plan(kernel, choices, target)
    partials = Partials(kernel, plan.splits)
    writer = KernelWriter(name, kernel, partials if plan.splits > 1 else None)
    tiles = _programs(kernel, plan.rows, plan.columns) * plan.splits
    programs = min(tiles, target.multiprocessors) if plan.is_persistent and not varies(tiles) else tiles
    every_tile = f"tile in tl.range(tl.program_id(0), {tiles}, {programs}, flatten=True)"
    with writer.loop(every_tile) if programs < tiles else nullcontext():
        if programs == tiles:
            writer.emit("tile = tl.program_id(0)")
        _write_tile(writer, kernel, plan, partials)
    function = writer.function(programs, num_warps=plan.warps, num_stages=plan.stages)
    return [function, *(partials.joined() if plan.splits > 1 else [])]


def _write_tile(writer: KernelWriter, kernel: Product, plan: _Plan, partials: Partials) -> None:
    row, column, depth = kernel.row, kernel.column, kernel.depth
    down, across = ceil_div(row.attr, plan.rows), ceil_div(column.attr, plan.columns)
    # The greatest group that divides the rows, so that no group is ragged.
    group = down if down <= 2 * plan.group else max(n for n in range(1, plan.group + 1) if down % n == 0)
    group = 1 if plan.group == 1 or across == 1 else group
    counts = {"batch": kernel.batch.attr, "split": plan.splits, "group": down // group}
    place = digits("tile", **counts, column=across, member=group)
    parts = scaled(place["group"], group, down), place["member"]
    row_block = " + ".join(part for part in parts if part != "0") or "0"
    row_block = f"({row_block})" if "+" in row_block else row_block
    writer.declare_tile(kernel.batch, "batch", place["batch"], 1, DOWN)
    writer.declare_tile(partials.split, "split", place["split"], 1, DOWN)
    writer.declare_tile(row, "row", scaled(row_block, plan.rows, row.attr), plan.rows, DOWN)
    writer.declare_tile(
        column, "column", scaled(place["column"], plan.columns, column.attr), plan.columns, ACROSS
    )
    totals = [f"total{number or ''}" for number in range(len(kernel.results))]
    writer.emit(*(f"{total} = tl.zeros([{plan.rows}, {plan.columns}], tl.float32)" for total in totals))
    with writer.loop(f"step in {writer.steps(ceil_div(depth.attr, plan.depth), plan.splits)}"):
        downward, start = var(depth.attr), scaled("step", plan.depth, depth.attr)
        writer.declare_tile(depth, "k", start, plan.depth, ACROSS)
        writer.declare_tile(downward, "k_down", start, plan.depth, DOWN)
        writer.emit(f"left = {writer.dot_operand(kernel.left, row, depth)}")
        for total, right in zip(totals, map(substitution({depth: downward}), kernel.rights), strict=True):
            writer.emit(f"right = {writer.dot_operand(right, downward, column)}")
            writer.emit(f"{total} = tl.dot(left, right, {total}{dot_precision(right.attr.dtype)})")
    writer.known |= dict(zip(kernel.results, totals, strict=True))
    if plan.splits > 1:
        for address, total in zip(partials.addresses, totals, strict=True):
            writer.store(partials.tensor, address, total, (row, column))
    else:
        writer.store(kernel.target, kernel.address, writer.data(kernel.body), (row, column))


def _plan(kernel: Product, choices: Choices, target: Target) -> _Plan:
    rows, columns = map(int, choices["tile"].split("x"))
    if rows * columns * len(kernel.rights) > _largest_tile(kernel, target):  # ranked for another fusion
        rows, columns = _ranked_tiles(kernel, target)[0]
    width, element_bytes = columns * len(kernel.rights), kernel.left.attr.dtype.itemsize
    depth, stages = int(choices["block_depth"]), int(choices["stages"])
    wanted = (
        _automatic_splits(kernel, rows, columns, target)
        if choices["splits"] == "auto"
        else int(choices["splits"])
    )
    is_persistent = choices["persistent"] == "yes"
    room = shared_room(target)
    if is_persistent:  # the epilogue's transposition then lies beside the next tile's operands
        is_wide = wanted > 1 or len(loads(kernel.body)) > 0
        scratch = rows * columns * (4 if is_wide else kernel.target.dtype.itemsize)
        is_persistent = 2 * scratch < room
        room -= scratch * is_persistent
    while stages * (rows + width) * depth * element_bytes > room:
        depth, stages = (depth, stages - 1) if stages > 3 or depth == MIN_DOT else (depth // 2, stages)
    is_lean = has_tensor_cores(kernel.left.attr.dtype) and not _has_heavy_epilogue(kernel)
    needed_warps = 8 if rows * width > (_SHARING_TILE if is_lean else _SHARING_TILE // 2) else 4
    warps = needed_warps if choices["warps"] == "auto" else max(needed_warps, int(choices["warps"]))
    splits = even_splits(math.ceil(kernel.depth.attr / depth), wanted)
    return _Plan(rows, columns, depth, stages, warps, splits, int(choices["swizzle"]), is_persistent)


def _has_heavy_epilogue(kernel: Product) -> bool:
    tiles = [load for load in loads(kernel.body) if load.free >= {kernel.row, kernel.column}]
    return bool(tiles) or any(expr.op in ("erf", "tanh") for expr in walk(kernel.body))


def _largest_tile(kernel: Product, target: Target) -> int:
    is_roomy = target.is_nvidia and target.capability >= 80 and target.shared_bytes_per_block > 128 * 1024
    return 128 * 256 if is_roomy and kernel.left.attr.dtype.itemsize == 2 else _SHARING_TILE


def _ranked_tiles(kernel: Product, target: Target) -> list[tuple[int, int]]:
    """Rows and columns of each product, by an estimate of the time: waves of programs times their work."""

    def cost(tile: tuple[int, int]) -> float:
        rows, width = tile[0], tile[1] * len(kernel.rights)
        splits = _automatic_splits(kernel, *tile, target)
        waves = math.ceil(_programs(kernel, *tile) * splits / target.multiprocessors)
        steps = kernel.depth.attr / splits + _SPLIT_COST * (splits > 1)
        if rows * width > _SHARING_TILE and _has_heavy_epilogue(kernel):  # no other program hides it
            steps += _EPILOGUE_COST
        return waves * steps * (rows * width + _LOAD_COST * (rows + width))

    tiles = [
        (
            min(rows, padded(kernel.row.attr)),
            min(padded(width // len(kernel.rights)), padded(kernel.column.attr)),
        )
        for rows, width in _TILES
        if rows * width <= _largest_tile(kernel, target)
    ]
    return sorted(dict.fromkeys(tiles), key=cost)


def _programs(kernel: Product, rows: int, columns: int) -> int:
    return kernel.batch.attr * ceil_div(kernel.row.attr, rows) * ceil_div(kernel.column.attr, columns)


def _automatic_splits(kernel: Product, rows: int, columns: int, target: Target) -> int:
    """Enough to give every multiprocessor a program."""
    short_by = target.multiprocessors // int(_programs(kernel, rows, columns))
    return max(1, min(short_by, int(kernel.depth.attr) // _MIN_SPLIT_DEPTH, _MAX_SPLITS))
