"""An Attention as a call of attention.cuh, with a second kernel where the keys are split."""

import math

from autokernel.backends.targets import Target
from autokernel.codegen.cuda.function import Shape
from autokernel.codegen.cuda.packs import without_branches
from autokernel.codegen.cuda.tiles import RESULT_PADDING, TilePrinter, source, whole
from autokernel.codegen.expr import make
from autokernel.codegen.gpu.function import Function
from autokernel.codegen.gpu.masks import mask_of, with_visible_keys
from autokernel.codegen.gpu.splits import even_splits, padded
from autokernel.codegen.kernels import Attention, Map
from autokernel.codegen.lowering.builder import require_fixed
from autokernel.codegen.rewrite import substitution
from autokernel.codegen.size import ceil_div
from autokernel.core.errors import UnsupportedError
from autokernel.core.knob import Choices, Knob, knob

_WARP_ROWS, _BUSY_WARPS = 16, 8
_RESERVED_BYTES = 1024  # of shared memory, for each block: by the driver, or by a reduction
_MAX_COLUMNS = 256  # a row's sums must fit the registers of four threads
_MIN_SKIPPING_KEYS = 1024  # under which the launch that finds them costs more than it saves
_MIN_SPLIT_KEYS, _MAX_SPLITS = 128, 64


def knobs(kernel: Attention, target: Target) -> list[Knob]:
    require_fixed([kernel.depth.attr, kernel.column.attr], "attention heads")
    if kernel.column.attr > _MAX_COLUMNS:
        raise UnsupportedError(f"the CUDA generator does not support attention heads over {_MAX_COLUMNS}")
    most = padded(kernel.row.attr)
    head_bytes = kernel.column.attr * kernel.values.attr.dtype.itemsize
    keys = (64, 32, 128) if head_bytes <= 128 else (64, 32) if head_bytes <= 256 else (32, 16)
    splits = [count for count in (1, 2, 4, 8, 16) if count * _MIN_SPLIT_KEYS // 2 <= kernel.key.attr]
    skips = ("skipped", "computed") if kernel.key.attr >= _MIN_SKIPPING_KEYS else ("computed", "skipped")
    may_split = len(splits) > 1 and _starves(kernel, _WARP_ROWS, target)
    return [
        knob("block_rows", "compute", [min(count, most) for count in (64, 128, 32)]),
        knob("block_keys", "memory", [min(count, padded(kernel.key.attr)) for count in keys]),
        knob("splits", "threading", ["auto", *splits * may_split]),
        knob("hidden_keys", "compute", skips if mask_of(kernel) and kernel.key.attr > 64 else ["computed"]),
    ]


def print_attention(name: str, kernel: Attention, choices: Choices, target: Target) -> list[Function | Map]:
    before: list[Map] = []
    if choices["hidden_keys"] == "skipped" and (mask := mask_of(kernel)):
        before, kernel = with_visible_keys(kernel, mask)
    queries = source(kernel.queries, kernel.row, kernel.depth)
    keys = source(kernel.keys, kernel.key, kernel.depth)
    values = source(kernel.values, kernel.column, kernel.key)
    depth, columns = whole(kernel.depth.attr, 16), whole(kernel.column.attr, 16)

    def shared_bytes(rows: int, block_keys: int) -> int:
        stage = keys.tile_bytes(block_keys, depth) + values.tile_bytes(columns, block_keys)
        return max(queries.tile_bytes(rows, depth) + 2 * stage, 4 * rows * (columns + RESULT_PADDING))

    rows, block_keys = int(choices["block_rows"]), int(choices["block_keys"])
    while shared_bytes(rows, block_keys) + _RESERVED_BYTES > target.shared_bytes_per_block:
        if rows == block_keys == 16:
            raise UnsupportedError(
                f"attention heads of {depth} do not fit the shared memory of {target.name}"
            )
        rows, block_keys = (rows // 2, block_keys) if rows > block_keys else (rows, block_keys // 2)
    # As many as stand on the GPU at once: a second wave would leave most of it idle.
    resident = min(
        target.shared_bytes_per_multiprocessor // (shared_bytes(rows, block_keys) + _RESERVED_BYTES),
        _BUSY_WARPS * _WARP_ROWS // rows,
    )
    fitting = target.multiprocessors * resident // int(_blocks(kernel, rows))
    most = min(int(kernel.key.attr) // _MIN_SPLIT_KEYS, _MAX_SPLITS) if _starves(kernel, rows, target) else 1
    steps = math.ceil(kernel.key.attr / block_keys)
    splits = even_splits(steps, min(fitting, most) if choices["splits"] == "auto" else int(choices["splits"]))

    top, total = (make("hole", "float", attr=text) for text in ("top", "total"))
    result = "total == 0.f ? NAN : result[lane]" if kernel.empty_is_nan and splits == 1 else "result[lane]"
    holes = {kernel.result: result, top: "top", total: "total"}
    printer = TilePrinter(kernel, splits, "const auto& result, float top, float total", holes)
    place = {kernel.batch: "batch", kernel.row: "row", kernel.key: "key"}
    product = make("hole", "float", *place, attr="product")
    score = without_branches(substitution({kernel.product: product})(kernel.score))
    printer.value("score", place, score, "float product")
    for label, operand in (("queries", queries), ("keys", keys), ("values", values)):
        printer.source(label, operand)
    if kernel.visible:
        printer.value("visible", {kernel.batch: "batch", kernel.row: "row"}, kernel.visible)
    plan = {
        "keys": kernel.key.attr,
        "block_rows": rows,
        "block_keys": block_keys,
        "warps": rows // _WARP_ROWS,
        "splits": splits,
        "causal": bool(kernel.causal),
        "queries_along_depth": queries.along_depth,
        "keys_along_depth": keys.along_depth,
        "values_along_keys": values.along_depth,
    }
    threads = target.warp_size * rows // _WARP_ROWS
    shape = Shape(_blocks(kernel, rows) * splits, threads, shared_bytes(rows, block_keys))
    return [*before, *printer.define(name, "attention", plan, shape)]


def _blocks(kernel: Attention, rows: int) -> int:
    return kernel.batch.attr * ceil_div(kernel.row.attr, rows)


def _starves(kernel: Attention, rows: int, target: Target) -> bool:
    """Whether the rows are too few to give every multiprocessor four warps."""
    return int(_blocks(kernel, rows)) * rows // _WARP_ROWS < 4 * target.multiprocessors
