"""The cases of the five stages."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Stage
from autokernel.harness import draws

Sizes = Mapping[str, int]
_ALWAYS_AFFORDABLE_ELEMENTS = 1 << 18
_MOST_GROWTH = 5


@dataclass(frozen=True, eq=False)
class Case:
    stage: Stage
    title: str
    sizes: Sizes = field(default_factory=dict)  # of the dynamic axes that differ from the example
    distribution: draws.Distribution | None = None
    layout_shift: int | None = None  # input i gets layout i + shift
    new_weights: bool = True
    repeats: int = 0  # further calls, which must give the same bits
    same_addresses: bool = False  # the inputs overwrite those of the call before


EXAMPLE = Case("smoke", "the example inputs", new_weights=False)


class Axes:
    """The example's shapes, and which of their axes may change."""

    def __init__(self, shapes: Mapping[int, Sequence[int]], dynamic: Mapping[int, Mapping[int, str]]) -> None:
        self._shapes = shapes
        self._names: dict[tuple[int, int], str] = {}
        self.sizes: dict[str, int] = {}
        try:
            for index, axes in dynamic.items():
                for axis, name in axes.items():
                    self.sizes.setdefault(name, shapes[index][axis])
                    self._names[index, axis % len(shapes[index])] = name
        except (LookupError, TypeError, AttributeError) as error:
            raise SetupError(
                f"DYNAMIC_DIMS = {dynamic!r} does not fit the tensor inputs, whose shapes are {shapes}. "
                'Write it as {input_index: {axis: "name"}}.'
            ) from error

    def shape(self, index: int, sizes: Sizes) -> list[int]:
        return [
            sizes.get(self._names.get((index, axis), ""), size)
            for axis, size in enumerate(self._shapes[index])
        ]

    def affordable(self, sizes: Sizes) -> bool:
        return self._elements(sizes) <= max(_ALWAYS_AFFORDABLE_ELEMENTS, _MOST_GROWTH * self._elements({}))

    def dealt(self, *values: int) -> Sizes:
        """The values, dealt out to the dynamic axes in turn."""
        return dict(zip(self.sizes, cycle(values)))

    def _elements(self, sizes: Sizes) -> int:
        return sum(math.prod(self.shape(index, sizes)) for index in self._shapes)


def plan(axes: Axes) -> list[Case]:
    """Every case after the example, in the order of the stages."""
    cases = [
        Case("shapes", "fresh inputs", new_weights=False),
        Case("shapes", "fresh inputs and re-drawn weights"),
        *_resized("shapes", _sweep(axes), axes),
        *(Case("stability", title, distribution=stress) for title, stress in draws.STRESSES.items()),
        Case("determinism", "repeated calls", repeats=2),
        Case("determinism", "new values at the same addresses", same_addresses=True),
        Case("determinism", "new values at other addresses"),
        *_resized("edges", _awkward_sizes(axes), axes),
    ]
    # A lane that is padded with 0 wins a maximum only against negative values.
    primes = axes.dealt(13, 7, 37)
    cases.append(Case("edges", "negative values", primes if axes.affordable(primes) else {}, draws.negative))
    cases += [Case("edges", "views", layout_shift=shift) for shift in range(len(draws.LAYOUTS))]
    cases.append(Case("edges", "zeros", distribution=draws.zeros))
    return cases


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


def _resized(stage: Stage, choices: Iterator[Sizes], axes: Axes) -> Iterator[Case]:
    seen = [axes.sizes]
    for choice in choices:
        sizes = {**axes.sizes, **choice}
        if sizes not in seen and axes.affordable(sizes):
            seen.append(sizes)
            yield Case(stage, ", ".join(f"{name}={size}" for name, size in sizes.items()), sizes)
