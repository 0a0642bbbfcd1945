"""Prints a convolution onto lines.h, where that suits it better than a blocked matrix product."""

from dataclasses import dataclass

from autokernel.codegen import index
from autokernel.codegen.candidate import Printed
from autokernel.codegen.convolution import suits_lines
from autokernel.codegen.cpp.schedule import (
    SHARINGS,
    Plan,
    round_up,
    scratch_floats,
    tile_name,
    tile_of,
    vector_unit,
)
from autokernel.codegen.cpp.step import Step, flat, plan_struct
from autokernel.codegen.expr import Expr, const, var, walk
from autokernel.codegen.kernels import Contraction, Phases, reads, varies_in_size
from autokernel.codegen.rewrite import MAX_LANES, substitution
from autokernel.codegen.size import ceil_div
from autokernel.core.knob import Choices, Knob, knob

_SHORT_RUN = 32  # under this, a matrix product spends its time on storing sums between runs
_MAX_TILE_ROWS, _MAX_TILE_VECTORS, _TILES_OFFERED = 16, 4, 4
_BUSY_SUMS = 8  # the latency of an FMA times its ports
_BLOCK_PIXELS = (256, 128, 512)


@dataclass(frozen=True)
class Lines:
    """A contraction's rows as planes of lines of pixels. Along a line, its left side moves evenly."""

    kernel: Contraction
    phases: Phases
    pixel_stride: int
    plane_pixels: int
    along_pixels: bool  # whether neighbouring pixels, and not columns, are neighbours in the result


def as_lines(kernel: Contraction) -> Lines | None:
    """None for what is better run as a matrix product."""
    if kernel.softmax or varies_in_size(kernel):
        return None
    rows, left = kernel.row.attr, kernel.left.args[0]
    phases = kernel.phases or Phases(min(_periods(kernel.row, left)), 1, const(True, "bool"))
    line, turn, phase = map(var, (rows // phases.width, ceil_div(phases.width, phases.count), phases.count))
    pixel_stride = index.stride_along(_in_line(kernel, phases, left, line, turn, phase), turn)
    planes = (size for size in _periods(kernel.row, kernel.address) if size % phases.width == 0)
    plane_pixels = next((size for size in planes if _runs_along_pixels(kernel, size)), None)
    if not kernel.phases:
        is_window = kernel.segment.attr > 1 or phases.width < rows or (plane_pixels or rows) < rows
        gains = plane_pixels or (kernel.segment.attr > 1 and kernel.depth.attr < _SHORT_RUN)
        fits = suits_lines(phases.width, kernel.segment.attr * kernel.depth.attr)
        if pixel_stride is None or not (is_window and gains and fits):
            return None
    assert pixel_stride is not None
    return Lines(kernel, phases, pixel_stride, plane_pixels or rows, plane_pixels is not None)


def _periods(row: Expr, address: Expr) -> list[int]:
    """The numbers of rows after which `address` jumps, longest first."""
    return sorted({row.attr, *index.divisors(address, row)}, reverse=True)


def _in_line(kernel: Contraction, phases: Phases, expr: Expr, line: Expr, turn: Expr, phase: Expr) -> Expr:
    # In two steps, as the phases need not divide the width.
    position = var(phases.width)
    expr = substitution({kernel.row: index.dot([line, position], [phases.width, 1])})(expr)
    return substitution({position: index.dot([turn, phase], [phases.count, 1])})(expr)


def _runs_along_pixels(kernel: Contraction, plane_pixels: int) -> bool:
    plane, pixel = var(kernel.row.attr // plane_pixels), var(plane_pixels)
    rewrite = substitution({kernel.row: index.dot([plane, pixel], [plane_pixels, 1])})
    address = rewrite(kernel.address)
    # These vectors start at any pixel, and Lanes would count on their alignment to see through these.
    return index.stride_along(address, pixel) == 1 and not any(
        part.op in ("floordiv", "mod", "below") and pixel in part.free for part in walk(rewrite(kernel.body))
    )


def line_knobs(lines: Lines, prefix: str) -> list[Knob]:
    return [
        knob(prefix + "line_tile", "compute", [tile_name(*tile) for tile in _tiles(lines)]),
        knob(prefix + "block_pixels", "memory", _BLOCK_PIXELS),
        knob(prefix + "sharing", "threading", SHARINGS),
    ]


def _tiles(lines: Lines) -> list[tuple[int, int]]:
    """Register tiles that fit, ordered by the cycles that they take on a line."""
    lanes, registers = vector_unit()
    width, count = min(lines.phases.width, max(_BLOCK_PIXELS)), lines.phases.count

    def cost(tile: tuple[int, int]) -> float:
        height, vectors = tile
        calls = sum(ceil_div(ceil_div(width - phase, count), height) for phase in range(min(count, width)))
        cycles = max(height * vectors, height + vectors, _BUSY_SUMS) + 0.2 * (height + vectors) + 0.5
        return calls * cycles * ceil_div(lines.kernel.column.attr, vectors * lanes)

    tiles = [
        (height, vectors)
        for height in range(1, min(max(1, width // count), _MAX_TILE_ROWS) + 1)
        for vectors in range(1, _MAX_TILE_VECTORS + 1)
        if (height + 1) * vectors + 1 <= registers
    ]
    return sorted(tiles, key=cost)[:_TILES_OFFERED]


@dataclass(frozen=True)
class LinePlan(Plan):
    lines: Lines
    block_lines: int
    pieces: int


def line_plan(lines: Lines, prefix: str, choices: Choices) -> LinePlan:
    tile_rows, tile_vectors = tile_of(choices[prefix + "line_tile"])
    width, count, limit = lines.phases.width, lines.phases.count, int(choices[prefix + "block_pixels"])
    tile_rows = min(tile_rows, max(1, width // count))
    pieces = max(1, width // max(limit, tile_rows * count))
    plane_lines = lines.plane_pixels // width
    block_lines = ceil_div(plane_lines, ceil_div(plane_lines, max(1, limit // width)))
    longest = width if pieces == 1 else (ceil_div(width // count, pieces) + 1) * count
    return LinePlan(
        tile_rows=tile_rows,
        tile_vectors=tile_vectors,
        block_rows=round_up(block_lines * longest, MAX_LANES),
        block_panels=1,
        block_depth=lines.kernel.depth.attr,
        prefetch=False,
        sharing=choices[prefix + "sharing"],
        lines=lines,
        block_lines=block_lines,
        pieces=pieces,
    )


def print_lines(position: int, plan: LinePlan) -> Printed:
    lines, kernel, phases = plan.lines, plan.lines.kernel, plan.lines.phases
    plane, pixel = var(kernel.row.attr // lines.plane_pixels), var(lines.plane_pixels)
    line, phase = var(lines.plane_pixels // phases.width), var(phases.count)
    sums = flat(f"sums{position}", scratch_floats(kernel, plan))
    step = Step(f"convolve{position}", reads(kernel), kernel.target, sums)
    emitter, plan_name = step.emitter, f"Plan{position}"
    step.declarations.append(plan_struct(plan_name, _constants(plan), plan.sharing))

    def at_first_pixel(expr: Expr) -> str:
        whole_line, zero = index.dot([plane, line], [line.attr, 1]), index.literal(0)
        start = substitution({kernel.depth: zero})(expr)
        return emitter.value(_in_line(kernel, phases, start, whole_line, zero, phase))

    def offer() -> str:
        run = f"{emitter.pointers[kernel.left.attr]} + {at_first_pixel(kernel.left.args[0])}"
        return f"if ({at_first_pixel(phases.taken)}) take({run});"

    def store() -> str:
        rewrite = substitution({kernel.row: index.dot([plane, pixel], [pixel.attr, 1])})
        return emitter.store(kernel.target, rewrite(kernel.address), rewrite(kernel.body))

    place = {kernel.batch: "batch", plane: "plane"}
    runs = {**place, line: "line", phase: "phase", kernel.segment: "segment"}
    step.define("left", runs, offer, "auto take")
    axes = [(pixel, "pixel"), (kernel.column, "column")][:: -1 if lines.along_pixels else 1]
    step.define_vector("finish", place | dict(axes), store, "Vec result")
    call = f"convolve_lines<{plan_name}>(step, left, {emitter.pointers[kernel.right]}, {sums.name}, finish);"
    return step.ending_in(call, kernel)


def _constants(plan: LinePlan) -> dict[str, int]:
    lines, kernel, phases = plan.lines, plan.lines.kernel, plan.lines.phases
    return {
        "batches": kernel.batch.attr,
        "planes": kernel.row.attr // lines.plane_pixels,
        "lines": lines.plane_pixels // phases.width,
        "width": phases.width,
        "columns": kernel.column.attr,
        "segments": kernel.segment.attr,
        "depth": kernel.depth.attr,
        "phases": phases.count,
        "pixel_stride": lines.pixel_stride,
        "tile_rows": plan.tile_rows,
        "tile_vectors": plan.tile_vectors,
        "block_lines": plan.block_lines,
        "pieces": plan.pieces,
        "block_rows": plan.block_rows,
        "along_pixels": lines.along_pixels,
    }
