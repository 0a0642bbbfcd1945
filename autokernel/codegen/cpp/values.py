"""Expressions as C++: a vector where the value differs between lanes, a scalar where it does not."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from autokernel.codegen.emitter import INFIX, Emitter, indented
from autokernel.codegen.expr import Expr
from autokernel.codegen.kernels import Tensor
from autokernel.codegen.rewrite import Lanes
from autokernel.codegen.rows import MAX_STRIDE, runs_along

_VECTOR_FUNCTIONS = {"abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "maximum", "minimum"}
_TYPES = {"float": ("float", "Vec"), "bool": ("bool", "Mask"), "int": ("Index", "Index")}


@dataclass(frozen=True)
class Loop:
    """The vector loop around the code being printed. Its variable holds the first lane's position."""

    lanes: Lanes | None = None
    count: str = "W"  # the lanes that are in use
    lane: str = "0"  # in code that runs lane by lane: which one


class CppEmitter(Emitter[Loop]):
    floordiv = "/"

    def __init__(self, pointers: Mapping[Tensor, str]) -> None:
        super().__init__(Loop())
        self.pointers = pointers

    def assignment(self, name: str, expr: Expr, text: str) -> str:
        return f"const {_TYPES[expr.kind][self.is_vector(expr)]} {name} = {text};"

    def is_vector(self, expr: Expr) -> bool:
        return expr.kind != "int" and self._varies(expr)

    def vector(self, expr: Expr) -> str:
        if self.is_vector(expr):
            return self.value(expr)
        return f"{'splat_mask' if expr.kind == 'bool' else 'splat'}({self.value(expr)})"

    def function(
        self,
        head: str,
        variables: Mapping[Expr, str],
        loop: Loop,
        body: Callable[[], str],
        guard: bool = False,
    ) -> str:
        """A lambda. `body` gives its last statement."""
        with self.scope(variables, loop, guard) as lines:
            self.emit(body())
        if len(lines) == 1 and "\n" not in lines[0]:
            return f"{head} AK_LAMBDA {{ {lines[0]} }}"
        return block(f"{head} AK_LAMBDA", lines)

    def scalar_function(self, variables: Mapping[Expr, str], body: Callable[[], str], tail: str = "") -> str:
        """A lambda that takes `variables`, and then the parameters in `tail`."""
        return self.function(f"[=]({_parameters(variables, tail)})", variables, Loop(), body)

    def vector_function(
        self, variables: Mapping[Expr, str], body: Callable[[], str], tail: str = "", capture: str = "="
    ) -> str:
        """The same with `lanes` before the tail. The last variable runs along them."""
        head = f"[{capture}]({_parameters(variables, 'int lanes', tail)})"
        return self.function(head, variables, Loop(Lanes(list(variables)[-1]), count="lanes"), body)

    def store(self, target: Tensor, address: Expr, body: Expr) -> str:
        pointer, loop = self.pointers[target], self.context
        if loop.lanes is None:
            return f"{pointer}[{self.value(address)}] = {self.value(body)};"
        value, stride = self.vector(body), loop.lanes.stride(address)
        if stride == 1:
            return f"store({pointer} + {self.value(address)}, {value}, {loop.count});"
        if stride is not None:
            return f"scatter({pointer} + {self.value(address)}, {stride}, {value}, {loop.count});"
        first, position = self.value(loop.lanes.variable), self.fresh("p")
        with self.scope({loop.lanes.variable: position}, Loop()) as lines:
            self.emit(f"{pointer}[{self.value(address)}] = {value}[{position} - {first}];")
        head = f"for (Index {position} = {first}; {position} < {first} + {loop.count}; ++{position})"
        return block(head, lines)

    def format(self, expr: Expr) -> str:
        is_vector = self.is_vector(expr)
        if is_vector and self._needs_single_lanes(expr):
            return self._per_lane(expr)
        operand = self.vector if is_vector else self.value
        match expr.op:
            case "const":
                return _literal(expr)
            case "hole":
                return expr.attr if is_vector else f"{expr.attr}[{self.context.lane}]"
            case "load":
                return self._load(expr, is_vector)
            case "checked":
                return f"step.checked({self.value(expr.args[0])}, {expr.attr})"
            case "reduce":
                return self._reduce(expr)
            case "branch":
                taken, otherwise = (self._lazily(side, is_vector) for side in expr.args[1:])
                return f"{self.value(expr.args[0])} ? {taken} : {otherwise}"
            case "where":
                return f"{self.value(expr.args[0])} ? {operand(expr.args[1])} : {operand(expr.args[2])}"
            case "cast" if expr.kind == "bool":
                return f"{self.value(expr.args[0])} != 0"
            case "cast":
                source = self.value(expr.args[0])
                return (
                    f"{source} ? splat(1.f) : Vec{{}}" if is_vector else f"{_TYPES[expr.kind][0]}({source})"
                )
            case "wrap32":
                return f"int32_t({self.value(expr.args[0])})"
            case "mul" if expr.kind == "float":
                return f"rounded({' * '.join(map(self.value, expr.args))})"
            case "neg":
                return f"-{self.value(expr.args[0])}"
            case "not":
                return f"{'~' if is_vector else '!'}{self.value(expr.args[0])}"
            case op if op in INFIX:
                return f" {INFIX[op]} ".join(map(operand if op in ("and", "or") else self.value, expr.args))
            case op if op in _VECTOR_FUNCTIONS:
                explicit = "<Index>" if expr.kind == "int" else ""
                return f"ak::{op}{explicit}({', '.join(map(operand, expr.args))})"
        arguments = ", ".join(self.value(arg) + "[lane]" * self.is_vector(arg) for arg in expr.args)
        call = f"__builtin_{expr.op}f({arguments})"
        return (
            f"per_lane(0, {self.context.count}, [&](Index lane) {{ return {call}; }})" if is_vector else call
        )

    def _varies(self, expr: Expr) -> bool:
        return self.context.lanes is not None and self.context.lanes.varies(expr)

    def _load(self, expr: Expr, is_vector: bool) -> str:
        pointer, address = self.pointers[expr.attr], self.value(expr.args[0])
        if not is_vector:
            return f"{pointer}[{address}]"
        assert self.context.lanes is not None
        stride = self.context.lanes.stride(expr.args[0])
        function = "load" if stride == 1 else f"load_every<{stride}>"
        return f"{function}({pointer} + {address}, {self.context.count})"

    def _needs_single_lanes(self, expr: Expr) -> bool:
        assert self.context.lanes is not None
        if expr.op == "load":
            widest = MAX_STRIDE if expr.kind == "float" else 1
            return self.context.lanes.stride(expr.args[0]) not in tuple(range(1, widest + 1))
        if expr.op == "branch":
            return self._varies(expr.args[0])
        return expr.op not in ("hole", "reduce") and any(arg.kind == "int" for arg in expr.args)

    def _per_lane(self, expr: Expr) -> str:
        assert self.context.lanes is not None
        variable, position = self.context.lanes.variable, self.fresh("p")
        first = self.value(variable)
        scalar = self.function(
            f"[&](Index {position})",
            {variable: position},
            Loop(lane=f"{position} - {first}"),
            lambda: f"return {self.value(expr)};",
        )
        return f"per_lane({first}, {self.context.count}, {scalar})"

    def _lazily(self, expr: Expr, as_vector: bool) -> str:
        operand = self.vector if as_vector else self.value
        if expr.op == "const":
            return operand(expr)
        return self.function("[&]()", {}, self.context, lambda: f"return {operand(expr)};", guard=True) + "()"

    def _reduce(self, expr: Expr) -> str:
        variable, body = expr.args
        name, combine = self.fresh("k"), expr.attr.capitalize()
        if not self.is_vector(expr) and runs_along(body, variable, MAX_STRIDE) and variable.attr >= 4:
            loop = Loop(Lanes(variable), count=self.fresh("lanes"))
            head = f"[&](Index {name}, int {loop.count})"
            term = self.function(head, {variable: name}, loop, lambda: f"return {self.vector(body)};")
            return f"reduce<{combine}>({variable.attr}, {term})"
        term = self.function(
            f"[&](Index {name})", {variable: name}, self.context, lambda: f"return {self.value(body)};"
        )
        return f"fold<{combine}>({variable.attr}, {term})"


def block(head: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{head} {{", *indented(lines, "  "), "}"])


def _parameters(variables: Mapping[Expr, str], *others: str) -> str:
    return ", ".join([*(f"Index {name}" for name in variables.values()), *filter(None, others)])


def _literal(expr: Expr) -> str:
    if expr.kind == "bool":
        return str(expr.attr).lower()
    if expr.kind == "int":
        return f"Index({expr.attr})"
    with np.errstate(over="ignore"):
        value = np.float32(expr.attr)
    magnitude = "NOT_A_NUMBER" if math.isnan(value) else "INF" if math.isinf(value) else f"{abs(value)!s}f"
    return f"(-{magnitude})" if np.signbit(value) else magnitude
