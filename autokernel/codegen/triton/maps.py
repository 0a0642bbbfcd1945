"""A Map as one kernel on tiles of [rows, columns]. Rows that fit in registers are read once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from autokernel.backends.targets import Target
from autokernel.codegen.candidate import PrintedStep
from autokernel.codegen.emitter import indented, pointer_names
from autokernel.codegen.expr import Expr, reductions
from autokernel.codegen.gpu.function import Function
from autokernel.codegen.gpu.maps import IDENTITIES, sum_of_exponentials
from autokernel.codegen.kernels import Map, reads
from autokernel.codegen.size import ceil_div, varies
from autokernel.codegen.triton.function import KernelWriter, digits, options_for
from autokernel.codegen.triton.tiling import MAX_UNROLLED, Tiling, choose
from autokernel.codegen.triton.values import ACROSS, DOWN, INDENT, literal, scaled
from autokernel.core.knob import Choices

_COMBINES = {
    "sum": "{} + {}",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
}
_TOTALS = {"sum": "tl.sum({}, {}, keep_dims=True)", "max": "greatest({}, {})", "min": "-greatest(-{}, {})"}
_OPTIONS = {"enable_fp_fusion": False}  # a product that is computed twice must be rounded alike both times


def print_map(name: str, kernel: Map, choices: Choices, target: Target) -> Function:
    tiling = choose(kernel, choices, target)
    writer = _MapWriter(name, kernel, tiling)
    return writer.function(writer.write(), num_warps=tiling.warps, **_OPTIONS)


def print_together(name: str, kernels: Sequence[Map], choices: Choices, target: Target) -> Function:
    """One launch for independent Maps of fixed sizes. Each gets a range of the programs."""
    sources = list(dict.fromkeys(tensor for kernel in kernels for tensor in reads(kernel)))
    pointers = pointer_names([*sources, *(kernel.target for kernel in kernels)])
    tilings = [choose(kernel, choices, target) for kernel in kernels]
    lines, helpers, programs = ["program = tl.program_id(0)"], [], 0
    for number, (kernel, tiling) in enumerate(zip(kernels, tilings, strict=True)):
        writer, helper, first = _MapWriter(name, kernel, tiling), f"{name}_part{number}", programs
        programs += writer.write("program")
        helpers.append(
            f"@triton.jit\ndef {helper}(program, {', '.join(writer.pointers.values())}):\n{writer.body}"
        )
        lines.append(f"{'elif' if number else 'if'} program < {programs}:")
        lines.append(
            f"{INDENT}{helper}(program - {first}, {', '.join(map(pointers.__getitem__, writer.pointers))})"
        )
    text = "\n".join(
        ["@triton.jit", f"def {name}({', '.join(pointers.values())}):", *indented(lines, INDENT)]
    )
    options = {
        "num_warps": max(tiling.warps for tiling in tilings),
        **_OPTIONS,
        **options_for("".join(helpers)),
    }
    operands = (
        f"reads={[tensor.name for tensor in sources]}, writes={[kernel.target.name for kernel in kernels]}"
    )
    launch = f"Launch({name}, ({programs},), {operands}, options={options})"
    return Function(text, PrintedStep(kernels[0], launch, tuple(kernels[1:])), helpers=tuple(helpers))


class _MapWriter(KernelWriter):
    def __init__(self, name: str, kernel: Map, tiling: Tiling) -> None:
        super().__init__(name, kernel)
        self._map, self._tiling = kernel, tiling
        self._names = {each: f"k{n or ''}" for n, each in enumerate(tiling.widths)} | {
            kernel.axes[1]: "column"
        }

    def write(self, program: str = "tl.program_id(0)") -> int:
        """Gives the number of programs."""
        kernel, tiling = self._map, self._tiling
        row, column = kernel.axes
        pieces = ceil_div(column.attr, tiling.widths[column]) if tiling.is_spread else 1
        blocks = ceil_div(row.attr, tiling.rows)
        place = digits(program, row=blocks, column=pieces)
        self.declare_tile(row, "row", scaled(place["row"], tiling.rows, row.attr), tiling.rows, DOWN)
        for variable in tiling.widths:
            if not tiling.loops_over(variable):
                self._declare(variable, "0")
        found = reductions(kernel.body)
        self._reduce_all([each for each in found if column not in each.free])
        with self._over(column, place["column"] if pieces != 1 else None):
            self._reduce_all([each for each in found if column in each.free])
            self.store(kernel.target, kernel.address, self.data(kernel.body), kernel.axes)
        return blocks * pieces

    def _declare(self, variable: Expr, piece: str) -> None:
        width, along = self._tiling.widths[variable], DOWN if variable in self._tiling.downward else ACROSS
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
        steps = ceil_div(variable.attr, width)
        if width > 1:
            counts = f"range({steps})"
        else:
            counts = (
                f"tl.static_range({steps})"
                if steps <= MAX_UNROLLED and not varies(steps)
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
            total = sum_of_exponentials(group[0])
            if total in pending and self._tiling.widths[variable] > 1 and self._tiling.loops_over(variable):
                self._online_softmax(group[0], total)
            else:
                self._reduce(variable, group, pending)
            pending = [each for each in pending if each not in self.known]

    def _reduce(self, variable: Expr, group: Sequence[Expr], pending: Sequence[Expr]) -> None:
        names = {each: self.fresh(each.attr) for each in group}
        if self._tiling.loops_over(variable):
            shape = self._shape(variable)
            self.emit(*(f"{names[each]} = tl.full({shape}, {_identity(each)}, tl.float32)" for each in group))
            with self._over(variable):
                for each, name in names.items():
                    self.emit(f"{name} = {_COMBINES[each.attr].format(name, self._term(each))}")
            tiles = names
        else:
            tiles = {each: self._term(each) for each in group}
        for each, name in names.items():
            # A NaN that the maximum skips still reaches the sum of the exponentials.
            is_softmax = sum_of_exponentials(each) in pending
            form = "tl.max({}, {}, keep_dims=True)" if is_softmax else _TOTALS[each.attr]
            if self._tiling.widths[variable] > 1:
                self.emit(f"{name} = {form.format(tiles[each], int(variable not in self._tiling.downward))}")
            self.known[each] = name

    def _online_softmax(self, greatest: Expr, exponentials: Expr) -> None:
        """Both in one pass: the sum so far is scaled down whenever the maximum rises."""
        variable, term, top, total = greatest.args[0], *map(self.fresh, ("term", "max", "sum"))
        shape, axis = self._shape(variable), int(variable not in self._tiling.downward)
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
        if variable in self._tiling.downward:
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
