"""The matrices of Winograd's method along one axis, for any window and stride."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

Matrix = tuple[tuple[float, ...], ...]

# By the number of products; the last point is infinity. For six, these round far less than 0, +-1, +-2.
_POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.5, -0.5, 1, -1, 2, -2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
MOST_POINTS = max(_POINTS)


@dataclass(frozen=True)
class Transform:
    """results = outputs @ ((weights @ taps) * (inputs @ pixels))"""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix

    @property
    def points(self) -> int:
        return len(self.inputs)

    @property
    def span(self) -> int:
        return len(self.inputs[0])

    @property
    def results(self) -> int:
        return len(self.outputs)


def phase_points(results: int, window: int, stride: int) -> int:
    """The points of the longest phase. Rounding grows quickly with them."""
    return results + math.ceil(window / stride) - 1


@functools.cache
def transform(results: int, window: int, stride: int) -> Transform:
    """A strided convolution is the sum of its phases: each has stride 1, on every stride-th pixel and tap."""
    span = (results - 1) * stride + window
    inputs, weights, columns = [], [], []
    for phase in range(min(stride, window)):
        part = _unstrided(results, len(range(phase, window, stride)))
        inputs += [_spaced(row, phase, stride, span) for row in part.inputs]
        weights += [_spaced(row, phase, stride, window) for row in part.weights]
        columns += [*zip(*part.outputs, strict=True)]
    return Transform(tuple(inputs), tuple(weights), tuple(zip(*columns, strict=True)))


def _unstrided(results: int, window: int) -> Transform:
    """Toom and Cook's product of polynomials by interpolation, transposed."""
    if window == 1:
        return Transform(_identity(results), ((1.0,),) * results, _identity(results))
    count = results + window - 1
    points = _POINTS[count]
    inputs, weights = [], []
    for point in points:
        others = [other for other in points if other != point]
        scale = math.prod(point - other for other in others)
        inputs.append((*_with_roots(others), 0.0))
        weights.append(tuple(point**power / scale for power in range(window)))
    outputs = [(*(point**power for point in points), power == results - 1) for power in range(results)]
    return Transform(
        (*inputs, _with_roots(points)),
        (*weights, _identity(window)[-1]),
        tuple(tuple(map(float, row)) for row in outputs),
    )


def _with_roots(roots: Sequence[float]) -> tuple[float, ...]:
    """A polynomial's coefficients, the constant first."""
    terms = [1.0]
    for root in roots:
        terms = [lower - root * same for lower, same in zip([0.0, *terms], [*terms, 0.0], strict=True)]
    return tuple(terms)


def _identity(size: int) -> Matrix:
    return tuple(tuple(float(row == column) for column in range(size)) for row in range(size))


def _spaced(values: Sequence[float], first: int, step: int, length: int) -> tuple[float, ...]:
    placed = {first + step * position: value for position, value in enumerate(values)}
    return tuple(placed.get(position, 0.0) for position in range(length))
