"""The tile and the warps with which a Map runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from autokernel.backends.targets import Target
from autokernel.codegen.expr import Expr, reductions
from autokernel.codegen.gpu.maps import step
from autokernel.codegen.gpu.splits import power_of_two
from autokernel.codegen.kernels import Map, loads
from autokernel.codegen.size import varies
from autokernel.core.knob import Choices, Knob, knob

MAX_UNROLLED = 16
_BLOCK, _LOOPED_BLOCK, _MIN_BLOCK = 2048, 4096, 512  # elements of a tile
_MAX_RESIDENT = 16384  # elements of a row that stays in registers
_THREAD_ELEMENTS, _MAX_THREAD_ELEMENTS = 16, 64
_VECTOR_ELEMENTS = 8
_MAX_WARPS = 16
_MIN_RUN = 128  # adjacent elements that make full use of the memory bus
_SQUARE_SIDE = 64
_SHARING_ROWS = 4  # rows that share one read of a vector, as in a product with one row
_RESULTS_PER_STEP = 4096  # of a reduction, from which on it pays to give each result to one thread


def knobs(kernels: Sequence[Map]) -> list[Knob]:
    longest = max(
        (each.attr for kernel in kernels for each in _variables(kernel, by_column=False)), default=0
    )
    return [
        knob("block", "memory", ["auto", *[4096, 1024, 8192, 2048, 512] * bool(kernels)]),
        knob("warps", "threading", ["auto", *[8, 4, 16, 2] * bool(kernels)]),
        knob("long_rows", "memory", ["resident", *["looped"] * (longest > _MIN_BLOCK)]),
    ]


@dataclass(frozen=True)
class Tiling:
    rows: int
    widths: dict[Expr, int]  # of the column and of each reduction's variable
    downward: list[Expr]  # the variables of reductions by column, which take the place of the rows
    is_spread: bool  # whether programs share the columns of a row
    warps: int

    def loops_over(self, variable: Expr) -> bool:
        return varies(variable.attr) or self.widths[variable] < variable.attr


def choose(kernel: Map, choices: Choices, target: Target) -> Tiling:
    row, column = kernel.axes
    along_row, by_column = _variables(kernel, by_column=False), _variables(kernel, by_column=True)
    longest = max((variable.attr for variable in along_row), default=1)
    is_resident = longest <= (_MAX_RESIDENT if choices["long_rows"] == "resident" else _MIN_BLOCK)
    shares = any(load.free == {variable} for variable in along_row for load in loads(kernel.body))
    is_product = shares and column.attr == 1 < row.attr
    results = row.attr * column.attr
    deep = [each for each in by_column if each.attr > max(MAX_UNROLLED, results / _RESULTS_PER_STEP)]
    if choices["block"] == "auto":
        work = max(row.attr * longest, results * max((each.attr for each in deep), default=1))
        filling = max(_MIN_BLOCK, power_of_two(work / target.multiprocessors) // 2)
        block = min(filling, _LOOPED_BLOCK if is_product or deep or not is_resident else _BLOCK)
    else:
        block = int(choices["block"])

    limit = block // _SHARING_ROWS if is_product else _MAX_RESIDENT if is_resident else block
    widths = {variable: min(limit, power_of_two(variable.attr)) for variable in along_row}
    wanted = _SQUARE_SIDE if deep else _column_width(kernel, block)
    widths.setdefault(column, min(wanted, power_of_two(column.attr)))
    across = max(widths.values())
    rows = 1 if deep else min(power_of_two(row.attr), max(1, block // across))
    for variable in by_column:
        tall = min(power_of_two(variable.attr), max(1, block // widths[column]))
        widths[variable] = tall if variable in deep else 1

    lanes = max([rows * across, *(widths[each] * widths[column] for each in deep)]) // target.warp_size
    if choices["warps"] != "auto":
        warps = max(int(choices["warps"]), lanes // _MAX_THREAD_ELEMENTS)
    elif is_product:  # a thread that holds the same columns of every row needs no exchange
        warps = across // target.warp_size // _VECTOR_ELEMENTS
    else:
        warps = max(lanes // _THREAD_ELEMENTS, min(4, lanes // _VECTOR_ELEMENTS))
    is_spread = column not in along_row and longest <= block
    return Tiling(
        rows, widths, by_column, is_spread, min(_MAX_WARPS, max(warps, 1, lanes // _MAX_THREAD_ELEMENTS))
    )


def _variables(kernel: Map, by_column: bool) -> list[Expr]:
    """Of the reductions that have a result for each column, or of those with one for the whole row."""
    column = kernel.axes[1]
    found = (each.args[0] for each in reductions(kernel.body) if (column in each.free) == by_column)
    return list(dict.fromkeys(found))


def _column_width(kernel: Map, block: int) -> int:
    row, column = kernel.axes
    addresses = [load.args[0] for load in loads(kernel.body) if load.free >= {row, column}]
    if any(step(address, row) == 1 != step(address, column) for address in addresses):  # a transposition
        return max(_SQUARE_SIDE, block // power_of_two(row.attr))
    dividing = int(column.attr) & -int(column.attr)
    needs_no_mask = dividing >= _MIN_RUN and dividing * row.attr >= block
    return min(block, dividing) if needs_no_mask else block
