"""Every policy and random sampling at equal budgets, and a second run with memory."""

import os
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from autokernel.bench.search.playing import RANDOM, Space, open_session, play
from autokernel.bench.search.table import Table
from autokernel.core.progress import Progress
from autokernel.core.record import Record
from autokernel.core.settings import Settings
from autokernel.pipeline.memory import recall, remember
from autokernel.search.policies import POLICIES

NEAR = 0.97  # of the best known kernel's speed
DEFAULT = Settings.model_fields["search"].default
ENTRANTS = (*POLICIES, RANDOM)


class Standing(Record):
    """Means over the runs. A run that never comes near counts as the budget plus one."""

    candidates_to_near: float
    reached: float  # the share of runs that came near
    curve: tuple[float, ...]  # the speedup of the kernel held after each candidate


class Region(Record):
    name: str
    kernels: int
    near: float  # how many of them are near the best
    best_speedup: float
    noise: float  # the median difference between two passes over one kernel
    standings: dict[str, Standing]


class Repeat(Record):
    """Totals over the seeds, for all regions of one model in one session."""

    model: str
    first_spent: int  # until the search ended by itself
    first_needed: int  # until it held its final kernels
    second_needed: int  # until it was as fast


def compare(table: Table, seeds: int, budget: int) -> Region:
    space, passes = Space(table), len(table.speedups)
    truths = [table.truth(seen) for seen in range(passes)]
    standings = {}
    with tempfile.TemporaryDirectory(prefix="autokernel-") as folder:
        for policy in ENTRANTS:
            curves, needed = [], []
            for seed in range(seeds):
                truth = truths[seed % passes]
                session = open_session([space], Path(folder), policy, seed, budget)
                held = play(session, [space], policy, seed % passes, persist=True)
                curve = [truth[best[table.hotspot.id]] if best else 0.0 for best in held]
                curves.append(curve + curve[-1:] * (budget - len(curve)))
                needed.append(_first_reaching(curves[-1], NEAR * max(truth)))
            standings[policy] = Standing(
                candidates_to_near=statistics.fmean(needed),
                reached=statistics.fmean(count <= budget for count in needed),
                curve=tuple(map(statistics.fmean, zip(*curves, strict=True))),
            )
    pairs = zip(table.speedups[0], table.speedups[-1], strict=True)
    return Region(
        name=table.name,
        kernels=len(table.kind_of),
        near=statistics.fmean(sum(each >= NEAR * max(truth) for each in truth) for truth in truths),
        best_speedup=statistics.fmean(map(max, truths)),
        noise=statistics.median(abs(first / last - 1) for first, last in pairs if last),
        standings=standings,
    )


def repeat(tables: Sequence[Table], seeds: int) -> Repeat:
    """The second run has another seed and sees another pass. Neither touches the user's library."""
    spaces, passes = [Space(table) for table in tables], len(tables[0].speedups)
    spent = first_needed = second_needed = 0
    for seed in range(seeds):
        truths = {table.hotspot.id: (table.hotspot, table.truth(seed % passes)) for table in tables}
        curves = []
        with (
            tempfile.TemporaryDirectory(prefix="autokernel-") as folder,
            mock.patch.dict(os.environ, XDG_DATA_HOME=folder),
        ):
            for run in (seed, seed + 1):
                session = open_session(spaces, Path(folder), DEFAULT, run, None)
                recall(session, Progress())
                times = [
                    sum(
                        hotspot.calls * hotspot.eager_ms / ((name in best and truth[best[name]]) or 1)
                        for name, (hotspot, truth) in truths.items()
                    )
                    for best in play(session, spaces, DEFAULT, run % passes, persist=False)
                ]
                remember(session, Progress())
                curves.append([1 / ms for ms in times])
        first, second = curves
        spent += len(first)
        first_needed += _first_reaching(first, first[-1])
        second_needed += _first_reaching(second, first[-1])
    return Repeat(
        model=tables[0].model, first_spent=spent, first_needed=first_needed, second_needed=second_needed
    )


def _first_reaching(curve: Sequence[float], goal: float) -> int:
    return next((count for count, speed in enumerate(curve, start=1) if speed >= goal), len(curve) + 1)
