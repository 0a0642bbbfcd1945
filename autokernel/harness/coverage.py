"""Which cases a candidate meets. Only Triton's interpreter is ever too slow for all of them."""

from dataclasses import dataclass, replace
from typing import Self

from autokernel.harness.cases import EXAMPLE, Axes, Case, plan

_INTERPRETER_BUDGET_S = 30.0
_CALLS_BESIDE_THE_CASES = 5
_FEWEST_PROGRAMS, _MOST_PROGRAMS = 3, 8
_ESSENTIAL = ("weights", "large", "same-addresses", "views-0")  # one of each later stage


@dataclass(frozen=True)
class Coverage:
    cases: tuple[Case, ...]
    example: Case = EXAMPLE
    programs: int | None = None  # of each launch
    notes: tuple[str, ...] = ()

    def excess(self, call_s: float) -> float:
        """Above 1, the cases take too long."""
        return call_s * (len(self.cases) + _CALLS_BESIDE_THE_CASES) / _INTERPRETER_BUDGET_S

    def at_size(self, case: Case) -> Case:
        return case if case.sizes else replace(case, sizes=self.example.sizes)

    def on_smaller_shapes(self, axes: Axes, call_s: float) -> Self:
        sizes, wanted = dict(axes.sizes), axes.elements({}) / (2 * self.excess(call_s))
        while axes.elements(sizes) > wanted and sizes[largest := max(sizes, key=sizes.__getitem__)] > 8:
            sizes[largest] //= 2
        example, kept = EXAMPLE.resized(sizes), {case.name for case in self.cases}
        smaller = replace(
            self, example=example, notes=(f"on reduced shapes, around {example.spelled_sizes}",)
        )
        cases = (smaller.at_size(case) for case in plan(axes.at(sizes)) if case.name in kept)
        return replace(smaller, cases=tuple(cases))

    def on_a_sample(self, call_s: float, example_ran: bool) -> Self:
        programs = _MOST_PROGRAMS if self.excess(call_s) < 4 else _FEWEST_PROGRAMS
        scope = "after the first case, " if example_ran else ""
        note = f"{scope}only {programs} programs of each launch ran, the first and the last among them"
        return replace(self, programs=programs, notes=(*self.notes, note))

    def on_fewer_cases(self) -> Self:
        cases = tuple(case for case in self.cases if case.name in _ESSENTIAL)
        return replace(self, cases=cases, notes=(*self.notes, "with one case for each stage"))
