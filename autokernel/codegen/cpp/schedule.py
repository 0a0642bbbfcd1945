"""The schedules that the search may try on this processor, and how a choice becomes tile sizes."""

from dataclasses import dataclass, field, replace

import torch

from autokernel.codegen.kernels import Contraction, Pack
from autokernel.codegen.rewrite import MAX_LANES
from autokernel.codegen.size import Size, ceil_div, varies
from autokernel.core.knob import Choices, Knob, knob

SHARINGS = ("even", "dynamic", "serial")
_FMA_LATENCY, _FMA_PORTS, _LOAD_PORTS = 4, 2, 2
_TILES_OFFERED = 6
_TILE_UNROLL = 4  # as in tile.h
_MAX_TILE_ROWS, _MAX_TILE_VECTORS = 12, 8
_BARE_ROWS, FEW_ROWS, MORE_ROWS, _MANY_ROWS = 2, 32, 64, 240
_ANY_SIZE = 3 << 20
_PASS_FLOATS = 64 * 1024  # of left rows per pass, so that they stay in a small L2 cache


def vector_unit() -> tuple[int, int]:
    """Lanes and registers."""
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": (16, 32), "AVX2": (8, 16)}.get(capability, (4, 32))


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def padded_columns(columns: int, vectors: int) -> int:
    """Buffers are sized for the widest vectors, so that they fit every processor."""
    return round_up(columns, vectors * MAX_LANES)


def tile_name(height: int, width: int) -> str:
    return f"{height}x{width}"


def tile_of(name: str) -> tuple[int, int]:
    height, width = map(int, name.split("x"))
    return height, width


@dataclass(frozen=True)
class Plan:
    """The constants of matmul.h and attention.h."""

    tile_rows: int
    tile_vectors: int
    block_rows: int
    block_panels: int
    block_depth: int
    prefetch: bool
    sharing: str
    narrow: bool = field(default=False, kw_only=True)  # whether the weights are packed by narrow.h


def contraction_knobs(kernel: Contraction, prefix: str, shares_weights: bool) -> list[Knob]:
    rows = _largest(kernel.row.attr)
    tiles = _tiles(kernel, kernel.row.attr)
    if shares_weights and not kernel.softmax:  # the width decides how they are packed
        width = _tiles(kernel, _MANY_ROWS)[0][1]
        tiles = [tile for tile in tiles if tile[1] == width]
    knobs = [knob(prefix + "tile", "compute", [tile_name(*tile) for tile in tiles[:_TILES_OFFERED]])]
    if kernel.softmax:
        knobs += [
            knob(prefix + "block_rows", "memory", [min(rows, limit) for limit in (48, 24, 96, 256)]),
            knob(prefix + "block_panels", "memory", [16, 8, 32, 4]),
        ]
    else:
        knobs += _blocking_knobs(kernel, prefix, kernel.row.attr)
    return [*knobs, knob(prefix + "sharing", "threading", SHARINGS)]


def _blocking_knobs(kernel: Contraction, prefix: str, usual_rows: int) -> list[Knob]:
    rows, depth = _largest(kernel.row.attr), _largest(kernel.depth.attr)
    # Few rows are bound by the weights: read those in order, in pieces that stay in L1.
    streaming = usual_rows <= FEW_ROWS
    depths = [min(depth, limit) for limit in ((128, 256, 64, 512) if streaming else (512, 256, 1024, 128))]
    fitting_rows = _PASS_FLOATS // _even_block(depth, depths[0], 1)
    row_limits = min(fitting_rows, 192), 64, 128, 32, 256
    return [
        knob(prefix + "block_depth", "memory", depths),
        knob(prefix + "block_rows", "memory", [min(rows, limit) for limit in row_limits]),
        knob(prefix + "block_panels", "memory", [1, 2, 4, 8] if streaming else [8, 16, 4, 2]),
        # With hardly any arithmetic between loads, the processor's own prefetcher does better alone.
        knob(prefix + "prefetch", "memory", ["off", "on"] if usual_rows <= _BARE_ROWS else ["on", "off"]),
    ]


def for_many_rows(kernel: Contraction, plan: Plan) -> Plan | None:
    """A second plan, where rows vary and the search times only an example with few."""
    if kernel.softmax or not varies(kernel.row.attr) or kernel.row.attr > FEW_ROWS:
        return None
    choices = {knob.name: knob.values[0] for knob in _blocking_knobs(kernel, "", MORE_ROWS)}
    tile = next(each for each in _tiles(kernel, _MANY_ROWS) if each[1] == plan.tile_vectors)
    many = plan_for(kernel, "", choices | {"tile": tile_name(*tile), "sharing": "even"})
    return replace(many, narrow=plan.narrow)


def narrowing_knob(kernel: Contraction, right: Pack, prefix: str, shares_weights: bool) -> Knob:
    """Widening takes a share of the vector units, so it pays where the weights are the bound."""
    values = ["wide"]
    is_plain = kernel.batch.attr == kernel.segment.attr == 1 and not kernel.softmax
    pairs_up = not varies(kernel.depth.attr) and kernel.depth.attr % _TILE_UNROLL == 0
    if is_plain and pairs_up and right.body.op == "load" and right.body.attr.fits_bfloat16:
        values.insert(0 if shares_weights or kernel.row.attr <= FEW_ROWS else 1, "narrow")
    return knob(prefix + "weights", "memory", values[:1] if shares_weights else values)


def plan_for(kernel: Contraction, prefix: str, choices: Choices) -> Plan:
    tile_rows, tile_vectors = tile_of(choices[prefix + "tile"])
    depth = _largest(kernel.depth.attr)
    return Plan(
        tile_rows=tile_rows,
        tile_vectors=tile_vectors,
        block_rows=_even_block(_largest(kernel.row.attr), int(choices[prefix + "block_rows"]), tile_rows),
        block_panels=int(choices[prefix + "block_panels"]),
        block_depth=_even_block(depth, int(choices.get(prefix + "block_depth", depth)), 16),
        prefetch=choices.get(prefix + "prefetch") == "on",
        sharing=choices[prefix + "sharing"],
        narrow=choices.get(prefix + "weights") == "narrow",
    )


def scratch_floats(kernel: Contraction, plan: Plan) -> int:
    block_columns = plan.block_panels * plan.tile_vectors * MAX_LANES
    if not kernel.softmax:
        return plan.block_rows * block_columns
    sums = plan.block_rows * padded_columns(kernel.column.attr, plan.tile_vectors)
    return plan.tile_rows * block_columns + sums


def _largest(extent: int) -> int:
    """What blocks are cut to. A size that varies may be far greater than in the example."""
    return _ANY_SIZE if isinstance(extent, Size) else extent


def _even_block(extent: int, limit: int, unit: int) -> int:
    """A block size near `limit` that leaves no small remainder."""
    return round_up(ceil_div(extent, ceil_div(extent, limit)), unit)


def _tiles(kernel: Contraction, rows: int) -> list[tuple[int, int]]:
    """Register tiles that fit, ordered by the cycles that their FMAs and loads take on this shape."""
    lanes, registers = vector_unit()
    # Rows that vary are taken at the example's count, and at as many as leave no remainder.
    counts = [int(rows), _MANY_ROWS] if isinstance(rows, Size) else [rows]
    widths = [int(kernel.column.attr), *([int(kernel.softmax.key.attr)] if kernel.softmax else [])]

    def cost(tile: tuple[int, int]) -> float:
        height, vectors = tile

        def cycles(height: int) -> float:
            loads = (height + vectors) / _LOAD_PORTS
            # Loads never hide entirely, least of all the panel's, and neither does the loop.
            exposed = 0.05 * height + 0.1 * vectors + 0.2
            return max(height * vectors / _FMA_PORTS, loads, _FMA_LATENCY) + exposed if height else 0

        padding = sum(round_up(width, vectors * lanes) / width for width in widths)
        per_row = sum((count // height * cycles(height) + cycles(count % height)) / count for count in counts)
        return per_row * padding / vectors

    tiles = [
        (height, vectors)
        for height in range(1, min(max(counts), _MAX_TILE_ROWS) + 1)
        for vectors in range(1, _MAX_TILE_VECTORS + 1)
        if height * vectors + (vectors if height > 1 else 0) + 1 <= registers
    ]
    return sorted(tiles, key=cost)
