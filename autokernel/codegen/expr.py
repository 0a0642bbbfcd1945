"""Scalar expressions over loop variables. Equal expressions are one object, which gives CSE for free."""

import itertools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from autokernel.codegen.size import Size

Kind = Literal["float", "int", "bool"]

# By the `attr` of a reduction: the operation that combines two terms, and the term that changes nothing.
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
IDENTITIES = {"sum": 0.0, "prod": 1.0, "max": -math.inf, "min": math.inf}

_serials = itertools.count()
_interned: "weakref.WeakValueDictionary[tuple[object, ...], Expr]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One operation. Besides elementwise primitives, `op` is one of:

    var        a loop variable in [0, attr)
    hole       a value that the enclosing kernel supplies, which varies with `args`
    const      attr
    load       element args[0] of the tensor attr
    reduce     args[1] combined by attr over the variable args[0]
    branch     like `where`, but the side not taken is not evaluated, as it may read out of bounds
    affine, floordiv, mod, below, checked      see index.py
    """

    op: str
    kind: Kind
    args: tuple["Expr", ...]
    attr: Any
    serial: int
    _free: frozenset["Expr"]

    @property
    def free(self) -> frozenset["Expr"]:
        """The variables that it depends on."""
        return frozenset([self]) if self.op == "var" else self._free


def make(op: str, kind: Kind, *args: Expr, attr: Any = None) -> Expr:
    # 0.0 and -0.0 compare equal, and NaN equals nothing.
    key = (op, kind, args, repr(attr) if op == "const" else attr)
    expr = _interned.get(key)
    if expr is None:
        free = frozenset[Expr]().union(*(arg.free for arg in args))
        if op == "reduce":
            free -= {args[0]}
        expr = _interned[key] = Expr(op, kind, args, attr, next(_serials), free)
    return expr


def var(extent: int) -> Expr:
    return Expr("var", "int", (), extent, next(_serials), frozenset())


def const(value: float, kind: Kind) -> Expr:
    if isinstance(value, Size):
        return cast(make("affine", "int", attr=((), value)), kind)
    return make("const", kind, attr={"float": float, "int": int, "bool": bool}[kind](value))


def cast(expr: Expr, kind: Kind) -> Expr:
    if expr.kind == kind:
        return expr
    return const(expr.attr, kind) if expr.op == "const" else make("cast", kind, expr)


def branch(condition: Expr, taken: Expr, otherwise: Expr) -> Expr:
    if condition.op == "const":
        return taken if condition.attr else otherwise
    return make("branch", taken.kind, condition, taken, otherwise)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct subexpression, once."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            pending.extend(reversed(expr.args))


def reductions(*roots: Expr) -> list[Expr]:
    return [expr for expr in walk(*roots) if expr.op == "reduce"]
