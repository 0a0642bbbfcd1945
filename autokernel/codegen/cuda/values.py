"""Expressions as one CUDA thread's statements. Arithmetic is fp32 and int64, whatever the tensors hold."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from autokernel.codegen import index
from autokernel.codegen.cuda.packs import Packs
from autokernel.codegen.emitter import INFIX, Emitter, indented
from autokernel.codegen.expr import Expr, walk
from autokernel.codegen.kernels import Tensor
from autokernel.core.errors import UnsupportedError

C_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.int64: "long long",
    torch.int32: "int",
    torch.bool: "bool",
}
_KINDS = {"float": "float", "int": "long long", "bool": "bool"}
_FUNCTIONS = {
    name: f"{name}f"
    for name in ("sqrt", "exp", "log", "tanh", "erf", "sin", "cos", "log1p", "expm1", "floor", "ceil", "pow")
}
_FUNCTIONS |= {"abs": "fabsf", "maximum": "maximum", "minimum": "minimum"}
_APPROXIMATIONS = {"div": "fast_divide", "exp": "__expf"}
_ON_INTEGERS = {"maximum": "greatest", "minimum": "least"}
_JUMPS = frozenset({"floor", "ceil", "eq", "ne", "lt", "le", "gt", "ge"})


class CudaEmitter(Emitter[None]):
    floordiv = "/"

    def __init__(self, pointers: Mapping[Tensor, str], approximate: bool) -> None:
        super().__init__(None)
        self.pointers, self._approximate = pointers, approximate

    def assignment(self, name: str, expr: Expr, text: str) -> str:
        gives_a_pack = expr.op == "reduce" and (
            expr.attr in ("pack", "softmax") or expr.args[1].attr == "pack"
        )
        if gives_a_pack or expr.op == "vector":
            return f"const auto {name} = {text};"
        return f"const {'Index' if expr.op in index.INDEX_OPS else _KINDS[expr.kind]} {name} = {text};"

    def function(self, parameters: str, variables: Mapping[Expr, str], body: Callable[[], str]) -> str:
        """A lambda. `body` gives its last statement."""
        with self.scope(variables, None) as lines:
            self.emit(body())
        if len(lines) == 1 and "\n" not in lines[0]:
            return f"[&]({parameters}) {{ {lines[0]} }}"
        return "\n".join([f"[&]({parameters}) {{", *indented(lines, "  "), "}"])

    def store(self, packs: Packs, target: Tensor, address: Expr, body: Expr) -> str:
        """The statement that stores a pack, given a split address and body."""
        pointer, values = self.pointers[target], self.value(packs.of(body))
        if (first := packs.start(address)) is not None:
            return f"store({pointer} + {self.value(first)}, {values});"
        places = self.value(packs.of(address))
        return f"scatter({pointer}, {places}, {values});"

    def reduce(self, expr: Expr) -> str:
        raise UnsupportedError("the CUDA generator does not support a reduction inside a product's epilogue")

    def format(self, expr: Expr) -> str:
        if expr.op == "const":
            return _literal(expr)
        if expr.op == "hole":
            return expr.attr
        if expr.op == "reduce":
            return self._pack(expr) if expr.attr == "pack" else self.reduce(expr)
        args = [self.value(arg) for arg in expr.args]
        match expr.op:
            case "load":
                return f"load<1>({self.pointers[expr.attr]} + {', '.join(args)})[0]"
            case "vector":
                return f"load<{expr.attr[1]}>({self.pointers[expr.attr[0]]} + {', '.join(args)})"
            case "lane":
                return f"{args[0]}[{args[1]}]"
            case "checked":
                return f"checked<Index>({', '.join([args[0], str(expr.attr), *args[1:]])})"
            case "where":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "cast":
                return f"{args[0]} != 0" if expr.kind == "bool" else f"({_KINDS[expr.kind]}){args[0]}"
            case "wrap32":
                return f"int({args[0]})"
            case "not":
                return f"!{args[0]}"
        if expr.kind == "int":  # an index may have 32 bits
            args = [
                f"(long long){a}" if e.op in index.INDEX_OPS else a
                for a, e in zip(args, expr.args, strict=True)
            ]
        return self._arithmetic(expr, args)

    def _arithmetic(self, expr: Expr, args: Sequence[str]) -> str:
        match expr.op, expr.kind:
            case "neg", _:
                return f"-{args[0]}"
            case "mul", "float":  # never fused: a product that is computed twice must be rounded alike
                function = "__fmul_rn"
            case op, "float" if self._approximate and op in _APPROXIMATIONS:
                function = _APPROXIMATIONS[op]
            case op, _ if op in INFIX:
                return f" {INFIX[op]} ".join(args)
            case op, "int" if op in _ON_INTEGERS:
                function = _ON_INTEGERS[op]
            case op, "float" if op in _FUNCTIONS:
                function = _FUNCTIONS[op]
            case _:
                raise UnsupportedError(f"the CUDA generator does not support {expr.op} on {expr.kind} values")
        return f"{function}({', '.join(args)})"

    def _pack(self, expr: Expr) -> str:
        lane, body = expr.args
        element = self.function("int lane", {lane: "lane"}, lambda: f"return {self.value(body)};")
        return f"each<{lane.attr}>({element})"


def may_approximate(target: Tensor, *roots: Expr) -> bool:
    """Whether some units in fp32's last place are lost in the result's own rounding, and tip no decision."""
    tipping = [
        expr for expr in walk(*roots) if expr.op in _JUMPS or (expr.op == "cast" and expr.kind != "float")
    ]
    narrow = target.dtype in (torch.float16, torch.bfloat16)
    return narrow and not any(expr.op in _APPROXIMATIONS for expr in walk(*tipping))


def _literal(expr: Expr) -> str:
    if expr.kind == "bool":
        return str(expr.attr).lower()
    if expr.kind == "int":  # the least long long has no literal
        return f"{expr.attr}LL" if expr.attr >= 0 else f"(~{~expr.attr}LL)"
    with np.errstate(over="ignore"):
        text = f"{np.float32(expr.attr)!s}f".replace("inff", "INFINITY").replace("nanf", "NAN")
    return f"({text})" if text.startswith("-") else text
