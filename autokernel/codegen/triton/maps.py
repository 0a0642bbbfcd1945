"""A Map as one kernel on tiles of [rows, columns]. Rows that fit in registers are read once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from autokernel.backends.targets import Target
from autokernel.codegen.expr import Expr, make
from autokernel.codegen.gpu.maps import IDENTITIES, reductions, step
from autokernel.codegen.gpu.splits import power_of_two
from autokernel.codegen.kernels import Map, loads
from autokernel.codegen.triton.function import Function, KernelWriter, digits, knob
from autokernel.codegen.triton.values import ACROSS, DOWN, literal, scaled
from autokernel.core.knob import Choices, Knob

_BLOCK, _LOOPED_BLOCK, _MIN_BLOCK = 2048, 4096, 512  # elements of a tile
_MAX_RESIDENT = 16384  # elements of a row that stays in registers
_THREAD_ELEMENTS = 16
_MIN_RUN = 128  # adjacent elements that make full use of the memory bus
_SQUARE_SIDE = 64
_SHARING_ROWS = 4  # rows that share one read of a vector, as in a product with one row
_MAX_UNROLLED = 16
_BUSY_RESULTS = 2**17  # so many fill a GPU even if one thread reduces each
_COMBINES = {
    "sum": "{} + {}",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
}
_TOTALS = {"sum": "tl.sum({}, {}, keep_dims=True)", "max": "greatest({}, {})", "min": "-greatest(-{}, {})"}


def knobs(kernels: Sequence[Map]) -> list[Knob]:
    longest = max((found.args[0].attr for kernel in kernels for found in reductions(kernel.body)), default=0)
    return [
        knob("block", "memory", ["auto", *[4096, 1024, 8192, 2048, 512] * bool(kernels)]),
        knob("warps", "threading", ["auto", *[8, 4, 16, 2] * bool(kernels)]),
        knob("long_rows", "memory", ["resident", *["looped"] * (longest > _MIN_BLOCK)]),
    ]


@dataclass(frozen=True)
class _Tiling:
    rows: int
    widths: dict[Expr, int]  # of the column and of each reduction's variable
    is_spread: bool  # whether programs share the columns of a row

    def loops_over(self, variable: Expr) -> bool:
        return self.widths[variable] < variable.attr


def print_map(name: str, kernel: Map, choices: Choices, target: Target) -> Function:
    column = kernel.axes[1]
    tiling = _tiling(kernel, choices, target)
    writer = _MapWriter(name, kernel, tiling)
    programs = writer.write()
    downward = max((tiling.widths[each] for each in _variables(kernel, with_column=True)), default=1)
    across = max(tiling.widths[each] for each in (column, *_variables(kernel, with_column=False)))
    elements = max(tiling.rows * across, downward * tiling.widths[column])
    if choices["warps"] == "auto":
        warps = min(16, max(elements // (_THREAD_ELEMENTS * target.warp_size), min(4, elements // 256), 1))
    else:
        warps = max(int(choices["warps"]), min(16, elements // 2048))  # fewer would spill
    # A product that is computed twice must be rounded alike both times.
    return writer.function(programs, num_warps=warps, enable_fp_fusion=False)


def _variables(kernel: Map, with_column: bool) -> list[Expr]:
    """Of the reductions that have a result for each column, or one for the whole row."""
    column = kernel.axes[1]
    found = (each.args[0] for each in reductions(kernel.body) if (column in each.free) == with_column)
    return list(dict.fromkeys(found))


def _tiling(kernel: Map, choices: Choices, target: Target) -> _Tiling:
    row, column = kernel.axes
    along_row, by_column = _variables(kernel, with_column=False), _variables(kernel, with_column=True)
    longest = max((variable.attr for variable in along_row), default=1)
    is_resident = longest <= (_MAX_RESIDENT if choices["long_rows"] == "resident" else _MIN_BLOCK)
    shares = any(each.free == {variable} for variable in along_row for each in loads(kernel.body))
    is_product = shares and column.attr == 1 < row.attr
    if choices["block"] == "auto":
        block = _BLOCK if is_resident and not is_product else _LOOPED_BLOCK
        work = row.attr * max(longest, column.attr * max((each.attr for each in by_column), default=1))
        block = min(block, max(_MIN_BLOCK, power_of_two(work / target.multiprocessors) // 2))
    else:
        block = int(choices["block"])
    if is_product:
        width = min(power_of_two(longest), block // _SHARING_ROWS)
    else:
        width = power_of_two(longest) if is_resident else min(power_of_two(longest), block)
    widths = {variable: min(width, power_of_two(variable.attr)) for variable in along_row}
    deep = [
        each for each in by_column if each.attr > _MAX_UNROLLED and row.attr * column.attr < _BUSY_RESULTS
    ]
    if column not in widths:
        widths[column] = _SQUARE_SIDE if deep else _column_width(kernel, block)
        widths[column] = min(widths[column], power_of_two(column.attr))
    widest = max(widths.values())
    for variable in by_column:
        tall = min(power_of_two(variable.attr), max(1, block // widths[column]))
        widths[variable] = tall if variable in deep else 1
    rows = 1 if deep else min(power_of_two(row.attr), max(1, block // widest))
    return _Tiling(rows, widths, is_spread=column not in along_row and longest <= max(width, block))


def _column_width(kernel: Map, block: int) -> int:
    row, column = kernel.axes
    addresses = [load.args[0] for load in loads(kernel.body) if load.free >= {row, column}]
    if any(step(address, row) == 1 != step(address, column) for address in addresses):  # a transposition
        return max(_SQUARE_SIDE, block // power_of_two(row.attr))
    dividing = column.attr & -column.attr
    needs_no_mask = dividing >= _MIN_RUN and dividing * row.attr >= block
    return min(block, dividing) if needs_no_mask else block


class _MapWriter(KernelWriter):
    def __init__(self, name: str, kernel: Map, tiling: _Tiling) -> None:
        super().__init__(name, kernel)
        self._map, self._tiling = kernel, tiling
        self._names = {each: f"k{n or ''}" for n, each in enumerate(tiling.widths)} | {
            kernel.axes[1]: "column"
        }
        self._downward = _variables(kernel, with_column=True)

    def write(self) -> int:
        """Gives the number of programs."""
        kernel, tiling = self._map, self._tiling
        row, column = kernel.axes
        pieces = math.ceil(column.attr / tiling.widths[column]) if tiling.is_spread else 1
        blocks = math.ceil(row.attr / tiling.rows)
        place = digits("tl.program_id(0)", row=blocks, column=pieces)
        self.declare_tile(row, "row", scaled(place["row"], tiling.rows, row.attr), tiling.rows, DOWN)
        for variable in tiling.widths:
            if not tiling.loops_over(variable):
                self._declare(variable, "0")
        found = reductions(kernel.body)
        self._reduce_all([each for each in found if column not in each.free])
        with self._over(column, place["column"] if pieces > 1 else None):
            self._reduce_all([each for each in found if column in each.free])
            self.store(kernel.target, kernel.address, self.data(kernel.body), kernel.axes)
        return blocks * pieces

    def _declare(self, variable: Expr, piece: str) -> None:
        width, along = self._tiling.widths[variable], DOWN if variable in self._downward else ACROSS
        start = f"tl.cast({piece}, tl.int32)" if width == 1 else piece
        self.declare_tile(variable, self._names[variable], scaled(start, width, variable.attr), width, along)

    @contextmanager
    def _over(self, variable: Expr, piece: str | None = None) -> Iterator[None]:
        """Runs the body for every tile of `variable`, or for the one that is given."""
        if piece or not self._tiling.loops_over(variable):
            if piece:
                self._declare(variable, piece)
            yield
            return
        width, counter = self._tiling.widths[variable], f"{self._names[variable]}_step"
        steps = math.ceil(variable.attr / width)
        if width > 1:
            counts = f"range({steps})"
        else:
            counts = (
                f"tl.static_range({steps})"
                if steps <= _MAX_UNROLLED
                else f"tl.range({steps}, loop_unroll_factor=4)"
            )
        with self.loop(f"{counter} in {counts}"):
            self._declare(variable, counter)
            yield

    def _reduce_all(self, pending: list[Expr]) -> None:
        """Reductions over one variable that do not wait for each other share a pass."""
        while pending:
            ready = [
                each for each in pending if all(inner in self.known for inner in reductions(each.args[1]))
            ]
            variable = ready[0].args[0]
            group = [each for each in ready if each.args[0] is variable]
            total = _sum_of_exponentials(group[0])
            if total in pending and 1 < self._tiling.widths[variable] < variable.attr:
                self._online_softmax(group[0], total)
            else:
                self._reduce(variable, group, pending)
            pending = [each for each in pending if each not in self.known]

    def _reduce(self, variable: Expr, group: Sequence[Expr], pending: Sequence[Expr]) -> None:
        totals = {each: self.fresh(each.attr) for each in group}
        is_looped = self._tiling.loops_over(variable)
        for each, total in totals.items():
            if is_looped:
                self.emit(f"{total} = tl.full({self._shape(variable)}, {_identity(each)}, tl.float32)")
        with self._over(variable):
            for each, total in totals.items():
                term = self._term(each)
                self.emit(f"{total} = {_COMBINES[each.attr].format(total, term) if is_looped else term}")
        for each, total in totals.items():
            if self._tiling.widths[variable] > 1:
                # A NaN that the maximum skips still reaches the sum of the exponentials.
                is_softmax = _sum_of_exponentials(each) in pending
                form = "tl.max({}, {}, keep_dims=True)" if is_softmax else _TOTALS[each.attr]
                self.emit(f"{total} = {form.format(total, int(variable not in self._downward))}")
            self.known[each] = total

    def _online_softmax(self, greatest: Expr, exponentials: Expr) -> None:
        """Both in one pass: the sum so far is scaled down whenever the maximum rises."""
        variable, term, top, total = greatest.args[0], *map(self.fresh, ("term", "max", "sum"))
        shape, axis = self._shape(variable), int(variable not in self._downward)
        self.emit(f"{total} = tl.zeros({shape}, tl.float32)")
        self.emit(
            f"{top} = tl.full({[*shape[:axis], 1, *shape[axis + 1 :]]}, {_identity(greatest)}, tl.float32)"
        )
        with self._over(variable):
            self.emit(
                f"{term} = {self._term(greatest)}",
                f"{top}_new = tl.maximum({top}, tl.max({term}, {axis}, keep_dims=True))",
                f'{top}_base = tl.where({top}_new == float("-inf"), 0.0, {top}_new)',
                f"{total} = {total} * tl.exp({top} - {top}_base) + tl.exp({term} - {top}_base)",
                f"{top} = {top}_new",
            )
        summed = _TOTALS["sum"].format(total, axis)
        self.emit(f"{total} = {summed} + ({top} - {top})  # NaN if the maximum is infinite")
        self.known |= {greatest: top, exponentials: total}

    def _shape(self, variable: Expr) -> list[int]:
        tiling, width = self._tiling, self._tiling.widths[variable]
        if variable in self._downward:
            return [max(width, tiling.rows), tiling.widths[self._map.axes[1]]]
        return [tiling.rows, width]

    def _term(self, reduction: Expr) -> str:
        variable, body = reduction.args
        term = self.data(body)
        if variable not in body.free:
            term = f"{term} + tl.zeros({self._shape(variable)}, tl.float32)"
        mask = self.masks.get(variable)
        return f"tl.where({mask}, {term}, {_identity(reduction)})" if mask else term


def _identity(reduction: Expr) -> str:
    return literal(IDENTITIES[reduction.attr])


def _sum_of_exponentials(greatest: Expr) -> Expr:
    """What a softmax would divide by, if this reduction is its maximum."""
    variable, term = greatest.args
    exponential = make("exp", "float", make("sub", "float", term, greatest))
    return make("reduce", "float", variable, exponential, attr="sum" if greatest.attr == "max" else None)
