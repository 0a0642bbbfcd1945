"""Rebuilding expressions: substitution, and what it tells about vector lanes."""

from collections.abc import Callable, Mapping

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, branch, make, var

MAX_LANES = 16  # every vector width divides this, so one analysis serves all processors


class Rewriter:
    """Maps an expression bottom-up. `replace` gets each rebuilt node and returns it or another."""

    def __init__(self, replace: Callable[[Expr], Expr], known: Mapping[Expr, Expr] | None = None) -> None:
        self._replace = replace
        self._known = dict(known or {})

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._known:
            args = tuple(map(self, expr.args))
            self._known[expr] = self._replace(expr if args == expr.args else _rebuild(expr, args))
        return self._known[expr]


def substitution(mapping: Mapping[Expr, Expr]) -> Rewriter:
    return Rewriter(lambda expr: expr, mapping)


def _rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    match expr.op:
        case "affine":
            return index.dot(args, *expr.attr)
        case "floordiv":
            return index.floordiv(args[0], expr.attr)
        case "mod":
            return index.mod(args[0], expr.attr)
        case "below":
            return index.below(args[0], 0)
        case "branch":
            return branch(*args)
    return make(expr.op, expr.kind, *args, attr=expr.attr)


class Lanes:
    """How expressions change between the lanes of an aligned vector of `variable`."""

    def __init__(self, variable: Expr, width: int = MAX_LANES) -> None:
        self.variable = variable
        self._lane = var(min(width, variable.attr))
        block = var((variable.attr + width - 1) // width)
        self._split = substitution({variable: index.dot([block, self._lane], [width, 1])})

    def varies(self, expr: Expr) -> bool:
        return self.variable in expr.free and self._lane in self._split(expr).free

    def stride(self, address: Expr) -> int | None:
        return index.stride_along(self._split(address), self._lane)
