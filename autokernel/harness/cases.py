"""The cases of the five stages."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Stage
from autokernel.harness import draws
from autokernel.runtime.sizes import evaluate, is_formula

Sizes = Mapping[str, int]
_ALWAYS_AFFORDABLE_ELEMENTS = 1 << 18
_MOST_GROWTH = 5


@dataclass(frozen=True)
class Case:
    stage: Stage
    name: str
    title: str = ""
    sizes: tuple[tuple[str, int], ...] = ()  # of the dynamic axes, unless they are the example's
    distribution: draws.Distribution | None = None
    layout_shift: int | None = None  # input i gets layout i + shift
    expanded: bool = False
    whole_rows: bool = False  # the masks have a row of each value
    other_scalars: bool = False  # for the inputs that are Python floats
    new_weights: bool = True
    repeats: int = 0  # further calls, which must give the same bits
    same_addresses: bool = False  # the inputs overwrite those of the call before

    @property
    def id(self) -> str:
        """With a seed, this fixes the inputs and weights."""
        sizes = ",".join(f"{name}={size}" for name, size in self.sizes)
        return f"{self.name}@{sizes}" if sizes else self.name

    @property
    def description(self) -> str:
        return ", ".join(filter(None, [self.title, self.spelled_sizes]))

    @property
    def spelled_sizes(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.sizes)

    def resized(self, sizes: Sizes) -> "Case":
        return replace(self, sizes=tuple(sizes.items()))


EXAMPLE = Case("smoke", "example", "the example inputs", new_weights=False)
FRESH = Case("shapes", "fresh", "fresh inputs", new_weights=False)
NEW_WEIGHTS = Case("shapes", "weights", "fresh inputs and re-drawn weights")
TIMED = Case("determinism", "timed", "fresh inputs", new_weights=False)
TELLING_NAMES = ("weights", "signed", "large", "tiny", "negative")  # few operators are idle on all of these


class Axes:
    """The example's shapes, and which of their axes may change."""

    def __init__(self, shapes: Mapping[int, Sequence[int]], dynamic: Mapping[int, Mapping[int, str]]) -> None:
        self._shapes, self._dynamic = shapes, dynamic
        self._names = {(index, axis): name for index, axes in dynamic.items() for axis, name in axes.items()}
        self.sizes: dict[str, int] = {}
        for (index, axis), name in self._names.items():
            if not is_formula(name, self._names.values()):
                self.sizes.setdefault(name, shapes[index][axis])

    def shape(self, index: int, sizes: Sizes) -> list[int]:
        shape = list(self._shapes[index])
        for axis, size in enumerate(shape):
            name = self._names.get((index, axis))
            if name is None or name in self.sizes:
                shape[axis] = sizes.get(name or "", size)
            else:
                shape[axis] = max(0, evaluate(name, {**self.sizes, **sizes}))
        return shape

    def at(self, sizes: Sizes) -> "Axes":
        return Axes({index: self.shape(index, sizes) for index in self._shapes}, self._dynamic)

    def affordable(self, sizes: Sizes) -> bool:
        return self.elements(sizes) <= max(_ALWAYS_AFFORDABLE_ELEMENTS, _MOST_GROWTH * self.elements({}))

    def dealt(self, *values: int) -> Sizes:
        """The values, dealt out to the dynamic axes in turn."""
        return dict(zip(self.sizes, cycle(values)))

    def elements(self, sizes: Sizes) -> int:
        return sum(math.prod(self.shape(index, sizes)) for index in self._shapes)


def plan(axes: Axes) -> list[Case]:
    """Every case after the example, in the order of the stages."""
    # A lane that is padded with 0 wins a maximum only against negative values.
    negative = Case("edges", "negative", "negative values", distribution=draws.negative)
    primes = axes.dealt(13, 7, 37)
    return [
        FRESH,
        NEW_WEIGHTS,
        *_resized(Case("shapes", "shape"), _sweep(axes), axes),
        *(Case("stability", name, title, distribution=how) for name, (title, how) in draws.STRESSES.items()),
        Case("determinism", "repeated", "repeated calls", repeats=2),
        Case("determinism", "same-addresses", "new values at the same addresses", same_addresses=True),
        Case("determinism", "other-addresses", "new values at other addresses"),
        *_resized(Case("edges", "edge"), _awkward_sizes(axes), axes),
        negative.resized(primes) if axes.affordable(primes) else negative,
        *(
            Case("edges", f"views-{shift}", "views", layout_shift=shift)
            for shift in range(len(draws.LAYOUTS))
        ),
        Case("edges", "expanded", "views", expanded=True),
        Case("edges", "whole-rows", "masks with a row of each value", whole_rows=True),
        Case("edges", "scalars", "other values of the float arguments", other_scalars=True),
        Case("edges", "zeros", "zeros", distribution=draws.zeros),
        *_resized(Case("edges", "empty"), ({name: 0} for name in axes.sizes), axes),
    ]


def find(case_id: str, cases: Sequence[Case], axes: Axes) -> Case:
    """The case that an id names. It may have sizes of its own, as a shrunk one does."""
    name, _, spelled = case_id.partition("@")
    named = {case.name: case for case in (EXAMPLE, *cases)}
    sizes = {axis: size for axis, _, size in (part.partition("=") for part in spelled.split(",") if part)}
    if name not in named or not all(axis in axes.sizes and size.isdecimal() for axis, size in sizes.items()):
        raise SetupError(
            f"--case {case_id} is no case of this problem. Give one of {', '.join(named)}; for other sizes "
            f"add @AXIS=SIZE,... with its dynamic axes ({', '.join(axes.sizes) or 'it has none'})."
        )
    return named[name].resized({axis: int(size) for axis, size in sizes.items()})


def _sweep(axes: Axes) -> Iterator[Sizes]:
    yield {name: max(1, size // 2) for name, size in axes.sizes.items()}
    yield {name: size + max(1, size // 4) for name, size in axes.sizes.items()}
    for name, size in axes.sizes.items():
        yield {name: 2 * size}
        yield {**{other: min(3, n) for other, n in axes.sizes.items()}, name: max(4 * size + 3, 259)}


def _awkward_sizes(axes: Axes) -> Iterator[Sizes]:
    yield axes.dealt(1)
    for name in axes.sizes:
        yield {name: 1}
    for values in ((7, 13, 5), (17, 31, 3), (33, 15, 9), (63, 65, 2), (3, 129, 127)):
        yield axes.dealt(*values)
    for step in (-1, 1):
        yield {name: max(1, size + step) for name, size in axes.sizes.items()}


def _resized(case: Case, choices: Iterator[Sizes], axes: Axes) -> Iterator[Case]:
    seen = [axes.sizes]
    for choice in choices:
        sizes = {**axes.sizes, **choice}
        if sizes not in seen and axes.affordable(sizes):
            seen.append(sizes)
            yield case.resized(sizes)
