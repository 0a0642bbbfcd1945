"""Elementwise primitives. Richer operators reach these through torch's decompositions."""

from collections.abc import Callable
from typing import Any

from autokernel.codegen.expr import Expr, Kind, cast, const, make
from autokernel.codegen.kernels import KINDS
from autokernel.codegen.lowering.builder import (
    Builder,
    Definition,
    Operand,
    Point,
    Result,
    element,
    require,
    rule,
)
from autokernel.codegen.size import Size

_RANK: list[Kind] = ["bool", "int", "float"]
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_FLOAT_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
_EXPANDED_POWERS = (0.5, *range(1, 9))
_MISH_IS_LINEAR = 20


def apply(op: str, *args: Expr | float) -> Expr:
    """An operation whose result has the kind of its arguments."""
    kind = next(arg.kind for arg in args if isinstance(arg, Expr))
    op = _ON_BOOLS.get(op, op) if kind == "bool" else op
    return make(op, kind, *(arg if isinstance(arg, Expr) else const(arg, kind) for arg in args))


def _kind_of(argument: Any) -> Kind:
    if isinstance(argument, Operand):
        return argument.kind
    return "bool" if isinstance(argument, bool) else "int" if isinstance(argument, int) else "float"


def _elementwise(name: str, formula: Callable[..., Expr], only: Kind | None = None) -> None:
    @rule(name)
    def lower(_: Builder, result: Result, *args: Any, rounding_mode: str | None = None) -> Definition:
        kind = KINDS[result.dtype]
        require(rounding_mode is None, f"{name} with rounding")
        require(only in (None, kind), f"{name} on {result.dtype}")
        return lambda point: formula(*(element(arg, point, kind) for arg in args))


def _primitive(op: str) -> Callable[..., Expr]:
    return lambda *args: apply(op, *args)


def _comparison(op: str) -> None:
    @rule(op)
    def lower(_: Builder, result: Result, left: Any, right: Any) -> Definition:
        kind = max(_kind_of(left), _kind_of(right), "int", key=_RANK.index)
        return lambda point: make(op, "bool", element(left, point, kind), element(right, point, kind))


for _name in ("mul", "neg", "maximum", "minimum"):
    _elementwise(_name, _primitive(_name))
for _name in (*_FLOAT_FUNCTIONS, "div", "floor", "ceil"):
    _elementwise(_name, _primitive(_name), only="float")
for _name in ("and", "or", "not"):
    _elementwise(f"logical_{_name}", _primitive(_name))
    _elementwise(f"bitwise_{_name}", _primitive(_name), only="bool")
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)
_elementwise("abs", lambda x: apply("abs", x) if x.kind == "float" else apply("maximum", x, apply("neg", x)))
_elementwise("relu", lambda x: apply("maximum", x, 0))
_elementwise("clamp_min", _primitive("maximum"))
_elementwise("clamp_max", _primitive("minimum"))
_elementwise("reciprocal", lambda x: apply("div", 1, x))
_elementwise("rsqrt", lambda x: apply("div", 1, apply("sqrt", x)))
_elementwise("sigmoid", lambda x: apply("div", 1, apply("add", 1, apply("exp", apply("neg", x)))))


def _mish(x: Expr) -> Expr:
    """tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2), which spares the logarithm and the tanh."""
    e = apply("exp", apply("minimum", x, _MISH_IS_LINEAR))
    n = apply("mul", e, apply("add", e, 2))
    return apply("mul", x, apply("div", n, apply("add", n, 2)))


_elementwise("mish", _mish, only="float")


@rule("clamp")
def _clamp(_: Builder, result: Result, source: Operand, min: Any = None, max: Any = None) -> Definition:
    kind = KINDS[result.dtype]

    def define(point: Point) -> Expr:
        value = element(source, point, kind)
        for op, bound in (("maximum", min), ("minimum", max)):
            if bound is not None:
                value = apply(op, value, element(bound, point, kind))
        return value

    return define


def _scaled_sum(op: str) -> None:
    @rule(op)
    def lower(_: Builder, result: Result, left: Any, right: Any, alpha: float = 1) -> Definition:
        kind = KINDS[result.dtype]

        def define(point: Point) -> Expr:
            term = element(right, point, kind)
            return apply(op, element(left, point, kind), term if alpha == 1 else apply("mul", term, alpha))

        return define


_scaled_sum("add")
_scaled_sum("sub")


@rule("pow")
def _power(_: Builder, result: Result, base: Any, exponent: Any) -> Definition:
    require(result.dtype.is_floating_point, f"pow on {result.dtype}")

    def define(point: Point) -> Expr:
        x = element(base, point, "float")
        if isinstance(exponent, Operand | Size) or abs(exponent) not in _EXPANDED_POWERS:
            return apply("pow", x, element(exponent, point, "float"))
        power = apply("sqrt", x) if abs(exponent) == 0.5 else x
        for _ in range(1, int(abs(exponent))):
            power = apply("mul", power, x)
        return power if exponent > 0 else apply("div", 1, power)

    return define


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    builder: Builder,
    _: Result,
    source: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand,
    variance: Operand,
    _momentum: float,
    epsilon: float,
) -> Definition:
    def define_scale(channel: Point) -> Expr:
        return apply(
            "div", weight(channel) if weight else 1, apply("sqrt", apply("add", variance(channel), epsilon))
        )

    scale = builder.map(define_scale, mean.shape)

    def define(point: Point) -> Expr:
        channel = point[1:2]
        scaled = apply("mul", apply("sub", source(point), mean(channel)), scale(channel))
        return apply("add", scaled, bias(channel)) if bias else scaled

    return define


@rule("where")
def _where(_: Builder, result: Result, condition: Operand, chosen: Any, otherwise: Any) -> Definition:
    kind = KINDS[result.dtype]
    return lambda point: make(
        "where",
        kind,
        cast(condition(point), "bool"),
        element(chosen, point, kind),
        element(otherwise, point, kind),
    )


@rule("clone", "_to_copy", "convert_element_type")
def _convert(_: Builder, result: Result, source: Operand, *_args: Any, **_options: Any) -> Definition:
    return source


@rule("copy")
def _copy(_: Builder, result: Result, _old: Operand, source: Operand, *_args: Any) -> Definition:
    return source


@rule("full", "full_like")
def _full(_: Builder, result: Result, _shape: Any, value: float, **_options: Any) -> Definition:
    return lambda point: const(value, KINDS[result.dtype])


@rule("scalar_tensor")
def _scalar(_: Builder, result: Result, value: float, **_options: Any) -> Definition:
    return lambda point: const(value, KINDS[result.dtype])


@rule("iota")
def _iota(_: Builder, result: Result, _length: int, *, start: int, step: int, **_options: Any) -> Definition:
    return lambda point: apply("add", apply("mul", point[0], step), start)
