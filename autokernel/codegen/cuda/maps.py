"""A Map as a kernel in which a team of threads works on a row, each on packs of neighbouring elements."""

import math
from typing import NamedTuple

from autokernel.backends.targets import Target
from autokernel.codegen import index
from autokernel.codegen.cuda.function import Shape, define, pointers_of
from autokernel.codegen.cuda.packs import Packs, best_packs
from autokernel.codegen.cuda.values import CudaEmitter, may_approximate
from autokernel.codegen.expr import Expr, make, reductions
from autokernel.codegen.gpu.function import Function
from autokernel.codegen.gpu.maps import sum_of_exponentials
from autokernel.codegen.gpu.splits import power_of_two
from autokernel.codegen.kernels import Map, varies_in_size
from autokernel.codegen.rewrite import substitution
from autokernel.codegen.size import ceil_div, varies
from autokernel.core.knob import Choices, Knob, knob

_BUSY_THREADS = 1024  # for each multiprocessor
_MIN_TEAM = 8  # 16 bytes each fill a cache line
_MAX_HOLDING_TEAM, _MAX_TEAM = 512, 1024  # the larger leaves a thread only 64 registers
_MAX_HELD = 32  # elements of a row that a thread keeps in registers between passes
_FOLD_UNROLL = 8
_SHORT = 64


class _Plan(NamedTuple):
    team: int
    block: int
    unroll: int
    pieces: int = 1
    slices: int = 1
    rereads: bool = False  # each pass over a row loads it again


def knobs(kernels: list[Map]) -> list[Knob]:
    """Without Maps they serve those that another choice brings, at their defaults."""
    count = None if kernels else 1
    return [
        knob("packs", "memory", (4, 2, 8, 1)[:count]),
        knob("threads", "threading", (256, 128, 512)[:count]),
    ]


def print_map(name: str, kernel: Map, choices: Choices, target: Target) -> Function:
    row, column = kernel.axes
    stored = best_packs(column, kernel.target.load(kernel.address), kernel.body)
    plan = _plan(kernel, stored, int(choices["packs"]), int(choices["threads"]), target)
    emitter = _TeamEmitter(kernel, plan)
    emitter.scopes[0].variables = {row: "row"}
    emitter.emit(f"const {emitter.team(row.attr)};", "[[maybe_unused]] const Index row = team.row;")
    body = _in_fewer_passes(kernel.body, column) if plan.rereads else kernel.body
    address, body = stored.split(kernel.address), stored.split(body)
    share = emitter.function(
        "Index chunk, bool inside",
        {stored.chunk: "chunk"},
        lambda: f"if (inside) {emitter.store(stored, kernel.target, address, body)}",
    )
    emitter.emit(f"{emitter.loop('for_each<', stored.chunk.attr, plan.unroll, share)};")
    blocks = ceil_div(row.attr * plan.pieces, plan.block // (plan.team * plan.slices))
    return define(name, kernel, emitter, Shape(blocks, plan.block))


def _plan(kernel: Map, stored: Packs, packs: int, block: int, target: Target) -> _Plan:
    row, column = kernel.axes
    busy = target.multiprocessors * _BUSY_THREADS
    found = reductions(kernel.body)
    along_rows = [each for each in found if column not in each.free]
    # Short reductions beside a long row are repeated for each piece of it.
    if any(each.args[0].attr * _SHORT >= column.attr for each in along_rows):
        several_passes = column.attr > 1 or any(reductions(each.args[1]) for each in along_rows)
        loops = [stored, *(best_packs(*each.args) for each in along_rows)]
        longest = max(loops, key=lambda each: each.chunk.attr)
        return _plan_rows(row.attr, longest, several_passes, packs, block, busy)
    terms = max((each.args[0].attr for each in found if column in each.free), default=1)
    return _plan_columns(row.attr, stored.chunk.attr, terms, packs, block, busy)


def _plan_rows(rows: int, longest: Packs, several_passes: bool, packs: int, block: int, busy: int) -> _Plan:
    """A row that is passed over several times stays in registers if it can, and else in L2."""
    chunks = longest.chunk.attr
    packs *= 4 // min(4, longest.lanes)  # narrow loads need more in flight
    team = min(power_of_two(chunks), max(power_of_two(chunks / packs), power_of_two(busy / rows), _MIN_TEAM))
    if not several_passes:
        team = min(team, max(block, min(_MAX_TEAM, power_of_two(busy / rows))))
        return _Plan(team, max(team, block), packs)
    team = min(team, _MAX_HOLDING_TEAM)
    steps = math.ceil(chunks / team)
    if steps <= packs or steps * longest.lanes <= _MAX_HELD:
        return _Plan(team, max(team, block), steps)
    return _Plan(_MAX_TEAM, _MAX_TEAM, min(packs, _MAX_HELD // 2 // longest.lanes), rereads=True)


def _plan_columns(rows: int, chunks: int, terms: int, packs: int, block: int, busy: int) -> _Plan:
    """No thread needs another's columns. Where they are too few, slices of a block share the terms."""
    steps = 1 if terms > 1 else max(1, min(packs, int(rows * chunks) // busy))
    narrowest = min(_MIN_TEAM, power_of_two(rows * chunks))
    slices = min(power_of_two(busy / (rows * chunks)), power_of_two(terms / 4), block // narrowest, 32)
    team = min(block // slices, power_of_two(chunks), max(power_of_two(chunks / steps), _MIN_TEAM))
    return _Plan(team, block, steps, ceil_div(chunks, team * steps), slices)


def _in_fewer_passes(body: Expr, column: Expr) -> Expr:
    """A row's maximum and its sum of exponentials become the two lanes of one reduction, "softmax"."""
    found = reductions(body)
    for greatest in found:
        if column not in greatest.free and (total := sum_of_exponentials(greatest)) in found:
            both = make("reduce", "float", *greatest.args, attr="softmax")
            top, summed = (make("lane", "float", both, index.literal(lane)) for lane in (0, 1))
            return _in_fewer_passes(substitution({greatest: top, total: summed})(body), column)
    return body


class _TeamEmitter(CudaEmitter):
    def __init__(self, kernel: Map, plan: _Plan) -> None:
        super().__init__(pointers_of(kernel), may_approximate(kernel.target, kernel.body))
        self._plan, self._varies = (
            plan,
            varies_in_size(kernel) or varies(*(axis.attr for axis in kernel.axes)),
        )

    def team(self, rows: int) -> str:
        plan = self._plan
        if self._varies:
            return f"VaryingTeam<Index, {plan.team}, {plan.block}, {plan.slices}> team({rows}, {plan.pieces})"
        return f"Team<Index{{{rows}}}, {plan.team}, {plan.block}, {plan.pieces}, {plan.slices}> team"

    def loop(self, head: str, count: int, unroll: int, body: str) -> str:
        """A call of the team's method. `head` runs up to the count among its template's arguments."""
        return (
            f"team.{head}{unroll}>({count}, {body})"
            if self._varies
            else f"team.{head}{count}, {unroll}>({body})"
        )

    def reduce(self, expr: Expr) -> str:
        variable, terms = expr.args
        if terms.attr == "pack":
            method, unroll = "fold", _FOLD_UNROLL
        else:
            packs = best_packs(variable, terms)
            method, unroll = "reduce", self._plan.unroll
            variable, terms = packs.chunk, packs.of(packs.split(terms))
        name = self.fresh("k")
        term = self.function(f"Index {name}", {variable: name}, lambda: f"return {self.value(terms)};")
        head = "softmax<" if expr.attr == "softmax" else f"{method}<{expr.attr.capitalize()}, "
        return self.loop(head, variable.attr, unroll, term)
