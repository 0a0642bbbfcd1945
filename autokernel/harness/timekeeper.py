"""The judge's side of a timing. It does the statistics, and holds the worker's times to its own clock."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from autokernel.core.measurement import Timing
from autokernel.harness.candidate import FaultError
from autokernel.harness.gpu_lock import exclusive
from autokernel.harness.kit import Kit
from autokernel.harness.pairing import PLACEMENT_NOISE, ROUNDS_TO_LOSE, Setup
from autokernel.harness.timing import Contender, Samples, paired_speedup, stopwatch, turn
from autokernel.sandbox.worker import WorkerError

Ask = Callable[..., Any]  # calls a method of pairing.Race in the worker

_SUSPICIOUS_SPEEDUP = 10
_WITHIN_REACH = 0.7  # of the leader's speedup: further behind than drift explains
_ROUGH = 2  # an interval this wide, as a corrected figure has, is nothing to rank by
_AUDIT_S = 0.008
_AUDIT_ROUNDS = 9
# An audit runs on warm caches and includes the host's work, which moves a GPU's times further.
_AUDIT_SLACK = {"cpu": 1.5, "cuda": 3.0}


def time_candidate(
    ask: Ask, input_sets: Sequence[list[Any]], own_reference: Contender | None = None
) -> tuple[Timing, list[Any]]:
    """The timing, and a snapshot of the candidate's results for each input set, taken among the timed calls.

    The first set is the example. `own_reference` runs the reference on it, in this process.
    Raises WorkerError for an answer that the timer's own code cannot have given.
    """
    setup = _expect(Setup, ask("prepare", input_sets[0]))
    device, copies = torch.device("cpu" if setup.device == "cpu" else "cuda"), max(1, setup.copies)
    with exclusive(device):
        samples, snapshots = _expect(tuple[Samples, list[Any]], ask("run", input_sets))
        if len(snapshots) != len(input_sets):
            raise WorkerError("left out the results of a timed call")
        if not _are_times(samples):
            samples = _samples_by_own_clock(ask)
        reference_ms, candidate_ms = (statistics.median(samples[name]) for name in ("reference", "candidate"))
        slack = _AUDIT_SLACK[device.type]
        hidden = _lasting_excess(functools.partial(_hidden_time, ask, reference_ms, candidate_ms), slack)
        slowed = 1.0
        if own_reference is not None:
            with torch.no_grad():
                slowed = _lasting_excess(functools.partial(_slowdown, ask, own_reference, device), slack)

    speedup, (low, high) = paired_speedup(samples["reference"], samples["candidate"])
    speedup, low, high = (figure / (hidden * slowed) for figure in (speedup, low, high))
    doubts = {
        f"by the judge's own clock the candidate is {hidden:.2g} times as slow as its process reported; "
        "the figure is corrected": hidden > 1,
        f"the reference ran {slowed:.2g} times as slowly beside the candidate as without it; "
        "the figure is corrected": slowed > 1,
        f"over {_SUSPICIOUS_SPEEDUP}x: check that the reference does no needless work": (
            speedup > _SUSPICIOUS_SPEEDUP
        ),
    }
    # A corrected figure is a rough one.
    spread = PLACEMENT_NOISE if hidden * slowed == 1 else slack
    timing = Timing(
        reference_ms=reference_ms / slowed / copies,
        candidate_ms=candidate_ms * hidden / copies,
        speedup=speedup,
        interval=(low / spread, high * spread),
        reference_peak_bytes=setup.reference_peak_bytes,
        candidate_peak_bytes=setup.candidate_peak_bytes,
        policy=setup.policy,
        flags=tuple(doubt for doubt, holds in doubts.items() if holds),
    )
    return timing, snapshots


class Leader:
    """A problem's fastest candidate so far, which each close rival races directly.

    A processor's neighbours and clock move eager and a native kernel differently, so speedups that were
    measured minutes apart rank two kernels badly.
    """

    def __init__(self) -> None:
        self._held: tuple[Kit, Timing] | None = None

    def rank(self, ask: Ask, timing: Timing) -> Timing:
        """Call it after all checks of a candidate: the leader's code then joins it in its worker."""
        if timing.interval[1] > _ROUGH * timing.interval[0]:
            return timing
        try:
            if self._held:
                kit, best = self._held
                if timing.speedup < _WITHIN_REACH * best.speedup:
                    return timing
                if not _are_times(samples := _expect(Samples, ask("duel", kit))):
                    return timing
                ratio, (low, _) = paired_speedup(samples["reference"], samples["candidate"])
                timing = timing.model_copy(update={"by_leader": best.standing * ratio})
                if low <= PLACEMENT_NOISE:
                    return timing
            self._held = _expect(Kit, ask("pack")), timing
        except (FaultError, WorkerError):  # the leader may be to blame
            self._held = None
        return timing


def _expect(kind: Any, answer: object) -> Any:
    """The candidate can make its process answer anything."""
    try:
        return TypeAdapter(kind).validate_python(answer)
    except ValidationError as error:
        raise WorkerError(f"gave the timer an answer of the wrong form: {error}") from error


def _are_times(samples: Samples) -> bool:
    reference, candidate = samples.get("reference", []), samples.get("candidate", [])
    return len(reference) == len(candidate) >= ROUNDS_TO_LOSE and all(
        0 < ms < math.inf for ms in reference + candidate
    )


def _lasting_excess(measure: Callable[[], float], slack: float) -> float:
    """1, unless `measure` is above `slack` every time. Noise strikes both sides, so it does not last."""
    excesses: list[float] = []
    for _ in range(_AUDIT_ROUNDS):
        excesses.append(measure())
        if excesses[-1] <= slack:
            return 1.0
    return statistics.median(excesses)


def _hidden_time(ask: Ask, reference_ms: float, candidate_ms: float) -> float:
    """The reported speedup over the one that this process sees, in batches that should last equally long."""
    batch_ms = max(
        _AUDIT_S * 1e3, min(max(reference_ms, candidate_ms), 1e3 * min(reference_ms, candidate_ms))
    )
    reference, candidate = (
        _own_ms(ask, name, min(2000, math.ceil(batch_ms / claimed))) / claimed
        for name, claimed in (("reference", reference_ms), ("candidate", candidate_ms))
    )
    return candidate / reference


def _own_ms(ask: Ask, name: str, calls: int) -> float:
    start = perf_counter()
    ask("repeat", name, calls)
    return (perf_counter() - start) / calls * 1e3


def _samples_by_own_clock(ask: Ask) -> Samples:
    """For a worker whose clock stands still."""
    rounds = [
        {name: _own_ms(ask, name, 1) for name in ("reference", "candidate")} for _ in range(_AUDIT_ROUNDS)
    ]
    return {name: [each[name] for each in rounds] for name in rounds[0]}


def _slowdown(ask: Ask, own_reference: Contender, device: torch.device) -> float:
    theirs = _expect(float, ask("fastest_reference_s", _AUDIT_S))
    return theirs / min(turn(functools.partial(stopwatch(device), own_reference), _AUDIT_S))
