"""Predicts the speed of choices that were not tried, from those that were.

A Gaussian process on the logarithm of the speedup: mostly a sum of one effect per knob, with some room for
knobs that interact.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from autokernel.core.knob import Choices, Knob

_EFFECT = 0.05  # the spread of one value's effect
_INTERACTION = 0.03
_KEPT_PER_CHANGE = 0.6  # of the interaction, between choices that differ in one knob
_NOISE = 0.02  # as between two copies of one kernel
_WORST = -0.2  # how much slower a kernel is than that says nothing about where the best is
_OBSERVATIONS = 200


def expected_gains(
    knobs: Sequence[Knob],
    priors: Mapping[tuple[str, str], float],
    measured: Sequence[tuple[Choices, float]],
    pending: Sequence[Choices],
    options: Sequence[Choices],
) -> list[float]:
    """Each option's expected improvement on the best. A speedup of 0 in `measured` is a rejection."""
    measured = sorted(measured, key=lambda pair: -pair[1])[:_OBSERVATIONS]
    points = [*(choices for choices, _ in measured), *pending[-_OBSERVATIONS:]]
    seen, known = len(measured), len(points)
    points += options
    codes = np.array([[knob.values.index(choices[knob.name]) for knob in knobs] for choices in points])
    prior = np.array([sum(priors.get(item, 0.0) for item in choices.items()) for choices in points])
    changes = (codes[:, None] != codes[None, :known]).sum(axis=2)
    covariance = _covariance(len(knobs), changes)
    gram = covariance[:known] + _NOISE**2 * np.eye(known)

    best = measured[0][1]
    speeds = np.array(
        [max(_WORST, math.log(speedup / best)) if speedup else _WORST for _, speedup in measured]
    )
    mean = prior + covariance[:, :seen] @ np.linalg.solve(gram[:seen, :seen], speeds - prior[:seen])
    # A pending option will tell what it tells, so its neighbours are less worth asking for.
    explained = (covariance[known:] * np.linalg.solve(gram, covariance[known:].T).T).sum(axis=1)
    spread = np.sqrt(np.maximum(_covariance(len(knobs), np.zeros(1)) - explained, 1e-12))
    z = (mean[known:] - mean[:known].max()) / spread
    above = 0.5 * np.vectorize(math.erfc)(-z / math.sqrt(2))
    return list(spread * (z * above + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)))


def _covariance(knobs: int, changes: np.ndarray) -> np.ndarray:
    return 1 + _EFFECT**2 * (knobs - changes) + _INTERACTION**2 * _KEPT_PER_CHANGE**changes
