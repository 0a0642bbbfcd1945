"""An Attention as one pass over the keys with an online softmax, and a second kernel where they are split."""

import math
from typing import NamedTuple

from autokernel.backends.targets import Target
from autokernel.codegen.expr import var
from autokernel.codegen.gpu.function import Function, has_tensor_cores
from autokernel.codegen.gpu.masks import mask_of, scale_of, with_visible_keys
from autokernel.codegen.gpu.splits import MIN_DOT, Partials, even_splits, padded, power_of_two
from autokernel.codegen.kernels import Attention, Map, loads
from autokernel.codegen.lowering.builder import require_fixed
from autokernel.codegen.rewrite import substitution
from autokernel.codegen.size import ceil_div, surely_less
from autokernel.codegen.triton.function import (
    KernelWriter,
    digits,
    dot_precision,
    shared_room,
)
from autokernel.codegen.triton.values import ACROSS, DOWN, scaled
from autokernel.core.errors import UnsupportedError
from autokernel.core.knob import Choices, Knob, knob

_MIN_SPLIT_KEYS, _MAX_SPLITS = 256, 64
_MIN_SKIPPING_KEYS = 1024  # with fewer, a launch to read the mask costs more than it can save
_PROGRAMS_PER_MULTIPROCESSOR = 2
_MAX_SUMS = 128 * 256  # fp32 values in a program's registers
_WARP_SUMS = 4096


class _Plan(NamedTuple):
    rows: int
    keys: int
    stages: int
    warps: int
    splits: int


def knobs(kernel: Attention, target: Target) -> list[Knob]:
    is_fast = has_tensor_cores(kernel.queries.attr.dtype)
    fills = _programs(kernel, 128) >= target.multiprocessors
    rows = ((128, 64, 32) if fills else (64, 128, 32)) if is_fast else (32, 64, 16)
    keys = (64, 128, 32) if is_fast else (32, 64, 16)
    splits = [count for count in (1, 2, 4, 8, 16) if count * 64 <= kernel.key.attr]
    mask = mask_of(kernel) if kernel.key.attr > 64 else None
    is_prepared = mask and all(load.attr.role == "weight" for load in loads(mask))
    skips = ["skipped", "computed"][:: 1 if is_prepared or kernel.key.attr >= _MIN_SKIPPING_KEYS else -1]
    can_split = len(splits) > 1 and not kernel.causal and not fills
    return [
        knob("block_rows", "compute", [min(count, padded(kernel.row.attr)) for count in rows]),
        knob("block_keys", "memory", [min(count, padded(kernel.key.attr)) for count in keys]),
        knob("stages", "memory", ((3, 2, 4) if is_fast else (2, 3, 1)) if target.is_nvidia else (1, 2)),
        knob("warps", "threading", ("auto", 8, 4)),
        knob("splits", "threading", ["auto", *splits * can_split]),
        knob("hidden_keys", "compute", skips if mask else ["computed"]),
    ]


def print_attention(name: str, kernel: Attention, choices: Choices, target: Target) -> list[Function | Map]:
    plan = _plan(kernel, choices, target)
    before: list[Map] = []
    if choices["hidden_keys"] == "skipped" and (mask := mask_of(kernel)):
        before, kernel = with_visible_keys(kernel, mask)
    partials = Partials(kernel, plan.splits)
    writer = _AttentionWriter(name, kernel, plan, partials)
    writer.write()
    programs = _programs(kernel, plan.rows) * plan.splits
    function = writer.function(programs, num_warps=plan.warps, num_stages=plan.stages)
    return [*before, function, *(partials.joined() if plan.splits > 1 else [])]


def _plan(kernel: Attention, choices: Choices, target: Target) -> _Plan:
    require_fixed([kernel.depth.attr, kernel.column.attr], "attention heads")
    rows, keys, stages = (int(choices[name]) for name in ("block_rows", "block_keys", "stages"))
    depth, columns = padded(kernel.depth.attr), padded(kernel.column.attr)
    element_bytes = kernel.queries.attr.dtype.itemsize
    mask_bytes = sum(load.attr.dtype.itemsize for load in loads(kernel.score) if kernel.key in load.free)

    def is_too_large() -> bool:
        stage = keys * (depth + columns) * element_bytes + rows * keys * mask_bytes
        loop = rows * depth * element_bytes + stages * stage + 4 * rows * keys
        return max(loop, 4 * rows * columns) > shared_room(target) or rows * (columns + keys) > _MAX_SUMS

    while is_too_large():
        if stages > 2 or (stages > 1 and rows == keys == MIN_DOT):
            stages -= 1
        elif rows == keys == MIN_DOT:
            raise UnsupportedError(
                f"attention heads of {depth} do not fit the shared memory of {target.name}"
            )
        else:
            rows, keys = (rows // 2, keys) if rows > keys else (rows, keys // 2)
    sums = rows * (columns + keys) * (1 if has_tensor_cores(kernel.queries.attr.dtype) else 4)
    needed_warps = min(8, max(4, power_of_two(sums / _WARP_SUMS)))
    warps = needed_warps if choices["warps"] == "auto" else max(needed_warps, int(choices["warps"]))
    short_by = _PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors // int(_programs(kernel, rows))
    automatic = min(short_by, int(kernel.key.attr) // _MIN_SPLIT_KEYS, _MAX_SPLITS)
    wanted = 1 if kernel.causal else automatic if choices["splits"] == "auto" else int(choices["splits"])
    return _Plan(rows, keys, stages, warps, even_splits(math.ceil(kernel.key.attr / keys), wanted))


def _programs(kernel: Attention, rows: int) -> int:
    return kernel.batch.attr * ceil_div(kernel.row.attr, rows)


class _AttentionWriter(KernelWriter):
    def __init__(self, name: str, kernel: Attention, plan: _Plan, partials: Partials) -> None:
        super().__init__(name, kernel, partials if plan.splits > 1 else None)
        self._attention, self._plan, self._partials = kernel, plan, partials
        self._depth_down, self._key_down = var(kernel.depth.attr), var(kernel.key.attr)
        # A plain scale joins the change to base 2, and both cost one multiply-add.
        scale = scale_of(kernel.score, kernel.product)
        self._scale = scale and scale * math.log2(math.e)

    def write(self) -> None:
        kernel, plan, partials = self._attention, self._plan, self._partials
        row, column, depth = kernel.row, kernel.column, kernel.depth
        blocks = ceil_div(row.attr, plan.rows)
        place = digits("tl.program_id(0)", batch=kernel.batch.attr, split=plan.splits, row=blocks)
        # Under a causal mask the last rows take longest, so they start first.
        is_reversed = (kernel.causal or kernel.visible) and blocks != 1
        block = f"({blocks - 1} - {place['row']})" if is_reversed else place["row"]
        self.declare_tile(kernel.batch, "batch", place["batch"], 1, DOWN)
        self.declare_tile(partials.split, "split", place["split"], 1, DOWN)
        self.emit(f"first_row = {scaled(block, plan.rows, row.attr)}")
        self.declare_tile(row, "row", "first_row", plan.rows, DOWN)
        self.declare_tile(column, "column", "0", padded(column.attr), ACROSS)
        self.declare_tile(depth, "d", "0", padded(depth.attr), ACROSS)
        self.declare_tile(self._depth_down, "d_down", "0", padded(depth.attr), DOWN)
        self.emit(
            f"queries = {self.dot_operand(kernel.queries, row, depth)}",
            f'top = tl.full([{plan.rows}], float("-inf"), tl.float32)',
            f"total = tl.zeros([{plan.rows}], tl.float32)",
            f"mixed = tl.zeros([{plan.rows}, {padded(column.attr)}], tl.float32)",
        )
        self._write_passes()
        divisor = "total" if kernel.empty_is_nan and plan.splits == 1 else "tl.where(total == 0, 1.0, total)"
        self.emit(f"result = mixed / {divisor}[:, None]")
        self.known[kernel.result] = "result"
        if plan.splits == 1:
            self.store(kernel.target, kernel.address, self.data(kernel.body), (row, column))
            return
        top = f"top[:, None] * {math.log(2)}" if self._scale else "top[:, None]"
        for address, value in zip(partials.addresses, ("result", top, "total[:, None]"), strict=True):
            self.store(partials.tensor, address, value, (row, column))

    def _write_passes(self) -> None:
        """Only the blocks of keys on the diagonal or at the end pay for a mask. Later ones are skipped."""
        plan, keys = self._plan, self._attention.key.attr
        whole, steps = keys // plan.keys, ceil_div(keys, plan.keys)
        if self._attention.causal:
            self.emit(f"diagonal = min(first_row // {plan.keys}, {whole})")
            if not surely_less(self._attention.row.attr, plan.rows + 1) and whole:
                self._write_pass("range(diagonal)", is_edge=False)
            end = f"min((first_row + {plan.rows + plan.keys - 1}) // {plan.keys}, {steps})"
            self._write_pass(f"range(diagonal, {end})", is_edge=True)
        elif visible := self._attention.visible:
            self.emit(f"visible = tl.max({self.value(visible)} + tl.zeros([{plan.rows}, 1], tl.float32))")
            self.emit(f"end = (visible.to(tl.int32) + {plan.keys - 1}) // {plan.keys}")
            if plan.splits > 1:
                self.emit(f"share = (end + {plan.splits - 1}) // {plan.splits}")
            own = "split * share, min((split + 1) * share, end)" if plan.splits > 1 else "end"
            self._write_pass(f"range({own})", is_edge=whole != steps)
        elif plan.splits > 1 or not whole:
            self._write_pass(self.steps(steps, plan.splits), is_edge=whole != steps)
        else:
            self._write_pass(f"range({whole})", is_edge=False)
            if whole != steps:
                self._write_pass(f"range({whole}, {steps})", is_edge=True)

    def _write_pass(self, steps: str, is_edge: bool) -> None:
        kernel, width = self._attention, self._plan.keys
        key, precision = kernel.key, dot_precision(kernel.queries.attr.dtype)
        keys = substitution({kernel.depth: self._depth_down})(kernel.keys)
        values = substitution({key: self._key_down})(kernel.values)
        with self.loop(f"step in {steps}"):
            start = scaled("step", width, key.attr)
            self.declare_tile(key, "key", start, width, ACROSS, inside=not is_edge)
            self.declare_tile(self._key_down, "key_down", start, width, DOWN, inside=not is_edge)
            self.emit(f"keys = {self.dot_operand(keys, self._depth_down, key)}")
            self.emit(f"products = tl.dot(queries, keys{precision})")
            self.known[kernel.product] = "products"
            scores = "products" if self._scale else self.data(kernel.score)
            seen = [self.masks.get(key), "(key <= row)" * (is_edge and kernel.causal)]
            if condition := " & ".join(filter(None, seen)):
                scores = f'tl.where({condition}, {scores}, float("-inf"))'
            # Any other score is scaled after the subtraction: a mask of -3e38 must not overflow.
            factor, exp = (f" * {self._scale}", "tl.exp2") if self._scale else ("", "tl.exp")
            self.emit(
                f"scores = {scores}",
                f"new_top = tl.maximum(top, tl.max(scores, 1){factor})",
                'base = tl.where(new_top == float("-inf"), 0.0, new_top)',
                f"weights = {exp}(scores{factor} - base[:, None])",
                f"fading = {exp}(top - base)",
                "top = new_top",
                "total = total * fading + tl.sum(weights, 1)",
            )
            self.emit(f"values = {self.dot_operand(values, self._key_down, kernel.column)}")
            self.emit(f"mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None]{precision})")
