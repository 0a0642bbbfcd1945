"""Rewrites an expression for a thread that computes a pack of neighbouring elements, with these operations:

vector     the pack of the tensor attr[0] with attr[1] lanes at args[0]; zeros unless args[1], if there is one
lane       lane args[1] of the pack args[0]
reduce     with the attr "pack": the pack of args[1] over the lanes args[0]
load, checked      gain a last argument where they stood in a branch, which says whether it is taken
"""

import functools
from collections.abc import Sequence

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, make, var
from autokernel.codegen.gpu.maps import reductions
from autokernel.codegen.kernels import loads
from autokernel.codegen.rewrite import Rewriter, substitution

WORD_BYTES = 16


class Packs:
    """`variable` as lanes * chunk + lane."""

    def __init__(self, variable: Expr, lanes: int) -> None:
        self.variable, self.lanes = variable, lanes
        self.chunk, self.lane = var(variable.attr // lanes), var(lanes)

    def split(self, expr: Expr) -> Expr:
        apart = {other: other for other in reductions(expr) if self.variable not in other.free}
        return substitution({self.variable: index.dot([self.chunk, self.lane], [self.lanes, 1]), **apart})(
            expr
        )

    def start(self, address: Expr) -> Expr | None:
        """The first lane's address, if the lanes of a split address form an aligned run."""
        if self.lanes == 1:
            return address
        if index.stride_along(address, self.lane) != 1:
            return None
        first = index.dot([address, self.lane], [1, -1])
        terms, constant = index.terms_of(first)
        return first if all(n % self.lanes == 0 for n in (constant, *dict(terms).values())) else None

    def of(self, expr: Expr) -> Expr:
        """The pack of a split expression."""
        return make(
            "reduce", expr.kind, self.lane, Rewriter(self._widen)(without_branches(expr)), attr="pack"
        )

    def _widen(self, expr: Expr) -> Expr:
        if expr.op == "load" and self.lane in expr.free:
            first, mask = self.start(expr.args[0]), expr.args[1:]
            if first is not None and not any(self.lane in condition.free for condition in mask):
                vector = make("vector", expr.kind, first, *mask, attr=(expr.attr, self.lanes))
                return make("lane", expr.kind, vector, self.lane)
        if expr.op == "reduce" and not expr.free.isdisjoint((self.chunk, self.lane)):
            terms = make("reduce", "float", self.lane, expr.args[1], attr="pack")
            return make(
                "lane", "float", make("reduce", "float", expr.args[0], terms, attr=expr.attr), self.lane
            )
        return expr


def best_packs(variable: Expr, *roots: Expr) -> Packs:
    """The widest packs in which the most is moved as vectors. Give a store as the load of its address."""
    found = [load for load in loads(*roots) if variable in load.free]
    narrowest = min((access.attr.dtype.itemsize for access in found), default=WORD_BYTES)
    widths = [w for w in (8, 4, 2) if w <= WORD_BYTES // narrowest and variable.attr % w == 0]

    def in_vectors(packs: Packs) -> int:
        return sum(a.attr.size for a in found if packs.start(packs.split(a.args[0])) is not None)

    best = max((Packs(variable, lanes) for lanes in widths), key=in_vectors, default=None)
    return best if best and in_vectors(best) else Packs(variable, 1)


def without_branches(root: Expr) -> Expr:
    """Both sides of a branch are computed, and only memory is guarded. So threads never part ways."""

    @functools.cache
    def visit(expr: Expr, conditions: tuple[Expr, ...]) -> Expr:
        if not expr.args:
            return expr
        if expr.op == "branch":
            condition = visit(expr.args[0], conditions)
            taken = visit(expr.args[1], (*conditions, condition))
            otherwise = visit(expr.args[2], (*conditions, make("not", "bool", condition)))
            return make("where", expr.kind, condition, taken, otherwise)
        if expr.op == "reduce":  # in a branch, it does not depend on what decides the branch
            conditions = ()
        args = [visit(arg, conditions) for arg in expr.args]
        if expr.op in ("load", "checked") and len(args) == 1 and _may_protect(conditions, expr):
            args.append(functools.reduce(lambda a, b: make("and", "bool", a, b), conditions))
        return make(expr.op, expr.kind, *args, attr=expr.attr)

    return visit(root, ())


def _may_protect(conditions: Sequence[Expr], access: Expr) -> bool:
    return any(loads(condition) or not condition.free.isdisjoint(access.free) for condition in conditions)
