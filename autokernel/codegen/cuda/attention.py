"""An Attention as a call of attention.cuh, with a second kernel where the keys are split."""

import math
from dataclasses import replace

from autokernel.backends.targets import Target
from autokernel.codegen.cuda.function import Function, Shape, power_of_two
from autokernel.codegen.cuda.packs import without_branches
from autokernel.codegen.cuda.tiles import RESULT_PADDING, Partials, TilePrinter, source, whole
from autokernel.codegen.expr import Expr, const, make
from autokernel.codegen.gpu.contractions import finish
from autokernel.codegen.kernels import Attention, Map
from autokernel.codegen.lowering.pointwise import apply
from autokernel.codegen.rewrite import substitution
from autokernel.core.errors import UnsupportedError
from autokernel.core.knob import Choices, Knob

_WARP_ROWS = 16
_MAX_COLUMNS = 256  # a row's sums must fit the registers of four threads
_MIN_SPLIT_KEYS, _MAX_SPLITS = 128, 64


def knobs(prefix: str, kernel: Attention, target: Target) -> list[Knob]:
    if kernel.column.attr > _MAX_COLUMNS:
        raise UnsupportedError(f"the CUDA generator does not support attention heads over {_MAX_COLUMNS}")
    most = max(_WARP_ROWS, power_of_two(kernel.row.attr))
    rows = dict.fromkeys(str(min(count, most)) for count in (64, 128, 32))
    head_bytes = kernel.column.attr * kernel.values.attr.dtype.itemsize
    keys = ("64", "32", "128") if head_bytes <= 128 else ("64", "32") if head_bytes <= 256 else ("32", "16")
    splits = [str(count) for count in (1, 2, 4, 8, 16) if count * _MIN_SPLIT_KEYS // 2 <= kernel.key.attr]
    return [
        Knob(name=f"{prefix}block_rows", values=tuple(rows), concern="compute"),
        Knob(name=f"{prefix}block_keys", values=keys, concern="memory"),
        Knob(
            name=f"{prefix}splits",
            values=("auto", *splits * (len(splits) > 1 and _starves(kernel, _WARP_ROWS, target) > 1)),
            concern="threading",
        ),
    ]


def print_attention(name: str, kernel: Attention, choices: Choices, target: Target) -> list[Function | Map]:
    queries = source(kernel.queries, kernel.row, kernel.depth)
    keys = source(kernel.keys, kernel.key, kernel.depth)
    values = source(kernel.values, kernel.column, kernel.key)
    depth, columns = whole(kernel.depth.attr, 16), whole(kernel.column.attr, 16)

    def shared_bytes(rows: int, block_keys: int) -> int:
        stage = keys.tile_bytes(block_keys, depth) + values.tile_bytes(columns, block_keys)
        return max(queries.tile_bytes(rows, depth) + 2 * stage, 4 * rows * (columns + RESULT_PADDING))

    rows = int(choices["block_rows"])
    block_keys = min(int(choices["block_keys"]), max(16, power_of_two(kernel.key.attr)))
    while shared_bytes(rows, block_keys) > target.shared_bytes_per_block:
        if rows == block_keys == 16:
            raise UnsupportedError(
                f"attention heads of {depth} do not fit the shared memory of {target.name}"
            )
        rows, block_keys = (rows // 2, block_keys) if rows > block_keys else (rows, block_keys // 2)
    wanted = min(_starves(kernel, rows, target), kernel.key.attr // _MIN_SPLIT_KEYS, _MAX_SPLITS)
    steps = math.ceil(kernel.key.attr / block_keys)
    splits = math.ceil(
        steps / math.ceil(steps / max(1, wanted if choices["splits"] == "auto" else int(choices["splits"])))
    )

    partials = Partials(kernel, 3, splits)
    top, total = (make("hole", "float", attr=text) for text in ("top", "total"))
    holes = {kernel.result: "result[lane]", top: "top", total: "total"}
    stores, rest = [(kernel.address, kernel.body)], []
    if splits > 1:
        stores = [(partials.address(plane), hole) for plane, hole in enumerate(holes)]
        rest = finish(kernel, {kernel.result: _merged(partials)})
        kernel = replace(kernel, target=partials.tensor, address=stores[0][0], body=kernel.result)

    printer = TilePrinter(kernel)
    printer.finish(partials.split, "const auto& result, float top, float total", holes, stores)
    place = {kernel.batch: "batch", kernel.row: "row", kernel.key: "key"}
    product = make("hole", "float", *place, attr="product")
    printer.value(
        "score",
        place,
        "float product",
        without_branches(substitution({kernel.product: product})(kernel.score)),
    )
    for label, operand in (("queries", queries), ("keys", keys), ("values", values)):
        printer.source(label, operand)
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
    return [printer.define(name, "attention", plan, shape), *rest]


def _blocks(kernel: Attention, rows: int) -> int:
    return kernel.batch.attr * math.ceil(kernel.row.attr / rows)


def _starves(kernel: Attention, rows: int, target: Target) -> int:
    """By what factor the rows fall short of giving every multiprocessor four warps."""
    return 4 * target.multiprocessors // (_blocks(kernel, rows) * rows // _WARP_ROWS)


def _merged(partials: Partials) -> Expr:
    """The splits' results, each weighted by its share of the softmax."""
    result, top, total = map(partials.load, range(3))
    zero = const(0, "float")

    def unless_empty(total: Expr, value: Expr) -> Expr:
        return make("where", "float", make("eq", "bool", total, zero), zero, value)

    weight = unless_empty(
        total, apply("mul", total, apply("exp", apply("sub", top, partials.reduce("max", top))))
    )
    weights = partials.reduce("sum", weight)
    return unless_empty(weights, apply("div", partials.reduce("sum", apply("mul", weight, result)), weights))
