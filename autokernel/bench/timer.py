"""Holds the timer to known answers. Each race has a fresh contained worker, as a candidate's has."""

import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from time import perf_counter

import jinja2
import torch

from autokernel.capture.model_file import ModelFile
from autokernel.core.measurement import Timing
from autokernel.core.record import Record
from autokernel.harness.calls import CallPlan
from autokernel.harness.candidate import Candidate, Source
from autokernel.harness.protocol import Job
from autokernel.harness.timekeeper import Leader, time_candidate

_PASSES = 10
_LIMIT_S = 120
_WORKING_SET_BYTES = 8 << 20
# It reads its input until the benchmark closes it, so it cannot outlive the benchmark.
_SPIN = "import select, sys\nwhile not select.select([sys.stdin], [], [], 0)[0]: sum(range(100_000))"


class Series(Record):
    """Races whose true speedup is `truth`."""

    truth: float
    busy: bool
    races: int
    wins: int
    covered: int  # by the interval
    flagged: int
    median_speedup: float
    median_seconds: float  # for one race, with its worker's start


class Ranking(Record):
    """One region's kernel, timed again and again. The spreads are standard deviations, over the mean."""

    races: int
    against_eager: float
    against_leader: float


def series(races: int, *, gain: bool, busy: bool) -> Series:
    """The reference is the candidate's own kernel. For a `gain` it makes 11 passes to the candidate's 10."""
    truth = (_PASSES + gain) / _PASSES
    with _spinning() if busy else contextlib.nullcontext():
        timings, seconds = zip(*_races(races, _source(_PASSES + gain), _source(_PASSES), None), strict=True)
    return Series(
        truth=truth,
        busy=busy,
        races=races,
        wins=sum(timing.won for timing in timings),
        covered=sum(timing.interval[0] <= truth <= timing.interval[1] for timing in timings),
        flagged=sum(bool(timing.flags) for timing in timings),
        median_speedup=statistics.median(timing.speedup for timing in timings),
        median_seconds=statistics.median(seconds),
    )


def ranking(races: int) -> Ranking:
    timings = [timing for timing, _ in _races(races, _source(1, eager=True), _source(1), Leader())]
    by_eager, by_leader = ([getattr(each, figure) for each in timings] for figure in ("speedup", "standing"))
    return Ranking(
        races=races,
        against_eager=statistics.pstdev(by_eager) / statistics.fmean(by_eager),
        against_leader=statistics.pstdev(by_leader) / statistics.fmean(by_leader),
    )


def _source(passes: int, eager: bool = False) -> str:
    template = resources.files(__package__).joinpath("timer.py.j2").read_text(encoding="utf-8")
    return jinja2.Template(template, trim_blocks=True).render(passes=passes, eager=eager)


def _races(count: int, reference: str, source: str, leader: Leader | None) -> Iterator[tuple[Timing, float]]:
    with tempfile.TemporaryDirectory(prefix="autokernel-") as folder:
        path = Path(folder, "reference.py")
        path.write_text(reference, encoding="utf-8")
        file = ModelFile(path)
        model, state = file.build(), {"w0": torch.randn(512, 128)}
        model.load_state_dict(state)
        file.run(file.module.ModelNew(), file.inputs())  # built once, for all workers
        job = Job(path, "cpu", {False: state, True: state}, CallPlan(), bool(leader), _WORKING_SET_BYTES)
        input_sets = [file.inputs(seed) for seed in range(2)]
        for _ in range(count):
            start = perf_counter()
            with Candidate(Source(source), interpret=True) as candidate:
                candidate.load(job, _LIMIT_S)
                ask = functools.partial(candidate.ask, "race", seconds=_LIMIT_S)
                timing, _ = time_candidate(ask, input_sets, functools.partial(model, *input_sets[0]))
                timing = leader.rank(ask, timing) if leader else timing
            yield timing, perf_counter() - start


@contextlib.contextmanager
def _spinning() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", _SPIN], stdin=subprocess.PIPE):
        yield
