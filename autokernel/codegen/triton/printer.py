"""Each Map as one Triton kernel, on blocks of [rows, lanes]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from autokernel.codegen.candidate import Printed, PrintedStep
from autokernel.codegen.emitter import INFIX, Emitter, indented, pointer_names
from autokernel.codegen.expr import Expr
from autokernel.codegen.kernels import Kernel, Map, Tensor, reads
from autokernel.codegen.rows import has_row_reductions
from autokernel.core.errors import UnsupportedError
from autokernel.core.knob import Choices, Knob

_TYPES = {"float": "tl.float32", "int": "tl.int64", "bool": "tl.int1"}
_FUNCTIONS = {
    name: f"tl.{name}" for name in ("abs", "exp", "log", "erf", "sin", "cos", "floor", "ceil", "where")
}
_FUNCTIONS |= {"sqrt": "tl.sqrt_rn", "tanh": "tanh", "maximum": "maximum", "minimum": "minimum"}
_IDENTITIES = {"sum": "0.0", "max": 'float("-inf")', "min": 'float("inf")'}
_COMBINES = {"sum": "{} + {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}
_ROW_TOTALS = {"sum": "tl.sum({}, 1)[:, None]", "max": "row_max({})", "min": "-row_max(-{})"}
_INDENT = "    "


def knobs(kernels: Sequence[Kernel], target: object) -> list[Knob]:
    if not all(isinstance(kernel, Map) for kernel in kernels):
        raise UnsupportedError(
            "the Triton generator writes elementwise and reduction kernels, not contractions"
        )
    return [
        Knob(name="block_lanes", values=("1024", "512", "2048", "256", "4096"), concern="memory"),
        Knob(name="block_rows", values=("4", "1", "16", "2", "8"), concern="threading"),
        Knob(name="warps", values=("4", "8", "2"), concern="compute"),
    ]


def print_kernels(kernels: Sequence[Kernel], choices: Choices, target: object) -> Printed:
    steps, functions = [], []
    for position, kernel in enumerate(kernels):
        assert isinstance(kernel, Map)
        pointers = pointer_names([*reads(kernel), kernel.target])
        emitter = _TritonEmitter(pointers, int(choices["block_rows"]), int(choices["block_lanes"]))
        programs = emitter.print_map(kernel)
        head = f"@triton.jit\ndef map{position}({', '.join(pointers.values())}):"
        functions.append("\n".join([head, *indented(emitter.scopes[0].lines, _INDENT)]))
        operands = f"reads={[tensor.name for tensor in reads(kernel)]}, writes={[kernel.target.name]}"
        # A product that is computed twice must be rounded alike both times.
        options = {"num_warps": int(choices["warps"]), "enable_fp_fusion": False}
        steps.append(
            PrintedStep(kernel, f"Launch(map{position}, ({programs},), {operands}, options={options})")
        )
    return Printed("\n\n\n".join(functions), steps, {})


@dataclass(frozen=True)
class _Block:
    masks: tuple[str, ...] = ()
    lanes: Expr | None = None  # the variable along axis 1


class _TritonEmitter(Emitter[_Block]):
    floordiv = "//"

    def __init__(self, pointers: Mapping[Tensor, str], rows: int, lanes: int) -> None:
        super().__init__(_Block())
        self._pointers, self._rows, self._lanes = pointers, rows, lanes

    def print_map(self, kernel: Map) -> int:
        """Prints the kernel's body and gives the size of its grid."""
        row, column = kernel.axes
        self._rows = min(self._rows, _power_of_two(row.attr))
        width = self._width(column)
        pieces = 1 if has_row_reductions(kernel) else math.ceil(column.attr / width)
        # Offsets are 64-bit. Adding `zero` makes a block of an address, so that it can take any mask.
        self.emit("program = tl.program_id(0).to(tl.int64)", "zero = tl.zeros([1, 1], tl.int64)")
        with self.scope({row: "row"}, _Block(("row_in",))) as row_lines:
            self.emit(f"row = program // {pieces} * {self._rows} + tl.arange(0, {self._rows})[:, None]")
            self.emit(f"row_in = row < {row.attr}")
            with self.scope({column: "column"}, _Block(("row_in", "column_in"), column)) as lines:
                self._declare_lanes("column", column, "begin")
                address = f"{self._pointers[kernel.target]} + {self.value(kernel.address)}"
                value = self.value(kernel.body)
                self.emit(f"tl.store({address} + 0 * row + 0 * column, {value}, mask=row_in & column_in)")
            if pieces > 1:
                self.emit(f"begin = program % {pieces} * {width}", *lines)
            else:
                self.emit(f"for begin in range(0, {column.attr}, {width}):", *indented(lines, _INDENT))
        self.emit(*row_lines)
        return math.ceil(row.attr / self._rows) * pieces

    def assignment(self, name: str, expr: Expr, text: str) -> str:
        return f"{name} = {text}"

    def format(self, expr: Expr) -> str:
        match expr.op:
            case "const":
                finite = expr.kind != "float" or math.isfinite(expr.attr)
                number = repr(expr.attr) if finite else f'float("{expr.attr}")'
                return f"tl.full([1, 1], {number}, {_TYPES[expr.kind]})"
            case "load":
                masks = f", mask={' & '.join(self.context.masks)}, other=0" if self.context.masks else ""
                address = self.value(expr.args[0]) if expr.free else f"zero + {self.value(expr.args[0])}"
                return f"tl.load({self._pointers[expr.attr]} + {address}{masks})"
            case "reduce":
                return self._reduce(expr)
            case "branch":
                condition = self.value(expr.args[0])
                taken, otherwise = (
                    self._masked(expr.args[1], condition),
                    self._masked(expr.args[2], f"~{condition}"),
                )
                return f"tl.where({condition}, {taken}, {otherwise})"
        args = [self.value(arg) for arg in expr.args]
        match expr.op:
            case "cast":
                return f"{args[0]} != 0" if expr.kind == "bool" else f"{args[0]}.to({_TYPES[expr.kind]})"
            case "wrap32":
                return f"{args[0]}.to(tl.int32).to(tl.int64)"
            case "neg" | "not":
                return f"{'-' if expr.op == 'neg' else '~'}{args[0]}"
            case op if op in INFIX:
                return f" {INFIX[op]} ".join(args)
            case op if op in _FUNCTIONS:
                return f"{_FUNCTIONS[op]}({', '.join(args)})"
        raise UnsupportedError(
            f"the Triton generator does not support {expr.op.replace('checked', 'gathers')}"
        )

    def _width(self, variable: Expr) -> int:
        return min(self._lanes, _power_of_two(variable.attr))

    def _declare_lanes(self, name: str, variable: Expr, begin: str) -> None:
        self.emit(f"{name} = zero + {begin} + tl.arange(0, {self._width(variable)})[None, :]")
        self.emit(f"{name}_in = {name} < {variable.attr}")

    def _masked(self, expr: Expr, condition: str) -> str:
        with self.scope(
            {}, replace(self.context, masks=(*self.context.masks, condition)), guard=True
        ) as lines:
            value = self.value(expr)
        self.emit(*lines)
        return value

    def _reduce(self, expr: Expr) -> str:
        variable, body = expr.args
        name, total, outer = self.fresh("k"), self.fresh("total"), self.context
        # The lanes may already belong to a variable that the result depends on. Then the loop is serial.
        serial = outer.lanes is not None
        block = outer if serial else _Block((*outer.masks, f"{name}_in"), variable)
        assert block.lanes is not None
        with self.scope({variable: name}, block) as lines:
            if serial:
                self.emit(f"{name} = zero + {name}_begin")
                term = self.value(body)
            else:
                self._declare_lanes(name, variable, f"{name}_begin")
                term = f"tl.where({name}_in, {self.value(body)}, {_IDENTITIES[expr.attr]})"
            self.emit(f"{total} = {_COMBINES[expr.attr].format(total, term)}")
        width = self._width(block.lanes)
        self.emit(f"{total} = tl.full([{self._rows}, {width}], {_IDENTITIES[expr.attr]}, tl.float32)")
        self.emit(
            f"for {name}_begin in range(0, {variable.attr}, {1 if serial else width}):",
            *indented(lines, _INDENT),
        )
        return total if serial else _ROW_TOTALS[expr.attr].format(total)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
