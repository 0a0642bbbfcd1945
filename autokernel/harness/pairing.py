"""The worker's side of a timing: a candidate races its eager reference, a region as in its model."""

import ctypes
import functools
import random
from collections.abc import Callable, Sequence
from time import sleep
from typing import Any, NamedTuple

import torch

from autokernel.harness import gpu_timing, kit
from autokernel.harness.compare import leaves, same_bits
from autokernel.harness.copies import copies_needed, in_turn, joined, sets_needed
from autokernel.harness.fresh_inputs import Feed
from autokernel.harness.moving_weights import MovingWeights
from autokernel.harness.peak_memory import peak_bytes
from autokernel.harness.timing import (
    Samples,
    paired_speedup,
    stopwatch,
    take_turns,
    tf32_policy,
    turn,
)

Side = Callable[..., Any]
Snapshot = Callable[[Any, list[Any]], Any]

_WARM_BYTES = 256 << 10  # of inputs, in a core's own cache
_LONGEST_LAP_S = 0.03  # a kernel that needs longer for its copies is not waiting for their weights
_SECONDS = 0.3
_TURN_S = 0.002
_ROUNDS = range(9, 101)
ROUNDS_TO_LOSE = 6
_CLEAR_LOSS = 0.8
# Two copies of one kernel differ by where their code and weights lie, which no number of rounds averages out.
PLACEMENT_NOISE = 1.02
_LIKELY_GAIN = 1.04
_DUEL_S = 0.15
_SETTLING_S = 0.002
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Setup(NamedTuple):
    copies: int  # calls of the kernel in each timed lap
    reference_peak_bytes: int
    candidate_peak_bytes: int
    policy: str
    device: str


class Course:
    """What all races on one problem share. Make it before a candidate loads."""

    def __init__(
        self,
        build_reference: Callable[[], torch.nn.Module],
        device: torch.device,
        is_region: bool,
        working_set_bytes: int,
        init_inputs: Callable[[], list[Any]] = list,
    ) -> None:
        self._init_inputs = init_inputs
        self.device, self.is_region, self.working_set_bytes = device, is_region, working_set_bytes
        self.settings = _settings()
        self._build, self._references = build_reference, [build_reference()]
        # Left to itself, glibc lets the heap's history decide which calls pay for fresh pages.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 512 << 20)

    def instantiate(self, candidate: type[torch.nn.Module]) -> torch.nn.Module:
        model = candidate(*self._init_inputs()).eval()
        model.load_state_dict(self._references[0].state_dict(), strict=False)
        return model

    def references(self, copies: int) -> list[torch.nn.Module]:
        """Every candidate meets the same ones, at the same addresses."""
        self._references += [self._build() for _ in range(copies - len(self._references))]
        return self._references[:copies]


class Race:
    """One candidate's timing. It gives raw times only: `timekeeper` judges them in another process."""

    def __init__(self, course: Course, model: torch.nn.Module, snapshot: Snapshot) -> None:
        self._course, self._snapshot = course, snapshot
        self._alone: dict[str, Side] = {"candidate": model, "reference": course.references(1)[0]}
        self._model, self._watch = model, stopwatch(course.device)
        self._flush: Callable[[], object] = lambda: None

    def prepare(self, example: list[Any]) -> Setup:
        """Builds, packs and warms both sides. Says how they will be timed, and the memory that they take."""
        course, device = self._course, self._course.device
        self._feed = Feed(example, device)
        self._other_feeds: list[Feed] = []
        outputs = len(leaves(self._model(*self._feed.fresh())))
        self._alone["reference"](*self._feed.fresh())
        peaks = {name: peak_bytes(self._call(side), device) for name, side in self._alone.items()}
        self._sides, copies = self._alone, 1
        policy = ["new input values for each call"]
        if course.is_region:
            state = self._model.state_dict()
            slowest_s = max(min(turn(self._lap_of(side), _TURN_S)) for side in self._alone.values())
            copies = copies_needed(sum(weight.nbytes for weight in state.values()), course.working_set_bytes)
            copies = max(1, min(copies, int(_LONGEST_LAP_S / slowest_s)))
            warm_bytes = gpu_timing.l2_bytes(device) // 4 if device.type == "cuda" else _WARM_BYTES
            sets = sets_needed(sum(tensor.nbytes for tensor in example), copies, warm_bytes)
            self._other_feeds = [Feed(example, device) for _ in range(sets - 1)]
            self._join = lambda kind: joined(kind, state, copies, len(example), outputs, sets)
            self._sides = {
                "candidate": self._join(type(self._model)),
                "reference": in_turn(course.references(copies), sets),
            }
            for side in self._sides.values():
                self._call(side)()
        policy.append(
            f"{copies} copies of the weights in turn" if copies > 1 and state else "one set of weights"
        )
        policy += self._prepare_gpu() if device.type == "cuda" else [f"{torch.get_num_threads()} threads"]
        return Setup(copies, peaks["reference"], peaks["candidate"], "; ".join(policy), device.type)

    def run(self, input_sets: Sequence[list[Any]]) -> tuple[Samples, list[Any]]:
        """The times, and a snapshot for each input set. Those calls hide among the others."""
        early = len(input_sets) - 1
        due = dict(zip(random.sample(range(ROUNDS_TO_LOSE), early), range(early), strict=True))
        snapshots: list[Any] = [None] * len(input_sets)
        laps = {name: self._lap_of(side) for name, side in self._sides.items()}
        plain_lap, calls = laps["candidate"], iter(range(1 << 62))

        def candidate_lap() -> float:
            if (index := due.get(next(calls))) is None:
                return plain_lap()
            seconds, snapshots[index] = self._checked_lap(input_sets[index])
            return seconds

        race = functools.partial(take_turns, rounds=_ROUNDS, turn_s=_TURN_S, before_round=self._mover())
        samples = race({**laps, "candidate": candidate_lap}, _SECONDS, decided=_has_lost)
        if _is_open(samples):
            more = race(laps, 2 * _SECONDS)
            samples = {name: times + more[name] for name, times in samples.items()}
        _, snapshots[-1] = self._checked_lap(input_sets[-1])
        if _settings() != self._course.settings:
            raise RuntimeError(
                f"it changes a setting that the rest of the model depends on, from "
                f"{self._course.settings} to {_settings()}"
            )
        return samples, snapshots

    def pack(self) -> kit.Kit:
        return kit.pack(type(self._model))

    def duel(self, leader: kit.Kit) -> Samples:
        """On the CPU: the times of an earlier candidate, as "reference", and of this one."""
        build = self._join if self._course.is_region else self._course.instantiate
        sides = {"candidate": self._sides["candidate"], "reference": build(kit.unpack(leader))}
        laps = {name: self._lap_of(side) for name, side in sides.items()}
        laps["reference"]()
        return take_turns(laps, _DUEL_S, _ROUNDS, _TURN_S, decided=_has_lost)

    def repeat(self, name: str, calls: int) -> None:
        """For another process to time with its own clock."""
        call = self._call(self._sides[name])
        # Replays follow each other closely, as their times leave the host's work out.
        lap = call if self._watch is gpu_timing.replay_seconds else functools.partial(self._watch, call)
        stopwatch(self._course.device)(lambda: [lap() for _ in range(calls)])

    def fastest_reference_s(self, seconds: float) -> float:
        """One warm call, for another process to compare with its own."""
        watch = stopwatch(self._course.device)
        call = functools.partial(self._alone["reference"], *self._feed.fresh())
        return min(turn(functools.partial(watch, call), seconds))

    def _mover(self) -> Callable[[], None]:
        """Gives both sides' weights other pages. A region's copies lie in many places already."""
        if self._course.is_region or self._course.device.type != "cpu":
            return lambda: None
        weights = MovingWeights(self._course.references(1)[0], self._model)

        def move() -> None:
            if weights.move():
                for side in self._sides.values():  # what it prepares from them is not timed
                    self._call(side)()

        return move

    def _prepare_gpu(self) -> list[str]:
        course = self._course
        how = "launches included, all streams drained"
        if course.is_region:
            self._let_inputs_move(False)
            replays = {name: gpu_timing.captured(self._call(side)) for name, side in self._sides.items()}
            graphs = {name: _ignoring_inputs(replay) for name, replay in replays.items() if replay}
            if len(graphs) == len(replays):
                self._sides, self._watch, how = graphs, gpu_timing.replay_seconds, "CUDA-graph replay"
            else:
                self._let_inputs_move(True)
        cache = "L2 left warm, since the model's weights fit in it"
        if not course.is_region:
            cache = "L2 flushed before each call"
        elif course.working_set_bytes > gpu_timing.l2_bytes(course.device):
            cache = "L2 flushed before the inputs are written"
        if "flushed" in cache:
            self._flush = gpu_timing.l2_flusher(course.device)
        return ["device events", how, cache, tf32_policy()]

    def _let_inputs_move(self, moves: bool) -> None:
        for feed in (*self._other_feeds, self._feed):
            feed.moves = moves

    def _written(self, values: list[Any] | None = None) -> list[Any]:
        """All sets of inputs in a row. The last has `values`, if there are any."""
        others = [each for feed in self._other_feeds for each in feed.fresh()]
        return others + (self._feed.fresh() if values is None else self._feed.exactly(values))

    def _inputs(self, values: list[Any] | None = None) -> list[Any]:
        """In a model, a region's inputs are warm and its weights cold. Alone, a kernel finds all cold."""
        if self._course.is_region:
            self._flush()
            return self._written(values)
        inputs = self._written(values)
        self._flush()
        return inputs

    def _call(self, side: Side) -> Callable[[], Any]:
        return functools.partial(side, *self._written())

    def _lap_of(self, side: Side) -> Callable[[], float]:
        return lambda: self._watch(functools.partial(side, *self._inputs()))

    def _checked_lap(self, values: list[Any]) -> tuple[float, Any]:
        inputs, results = self._inputs(values), []
        seconds = self._watch(lambda: results.append(self._sides["candidate"](*inputs)))
        at_return = _probes(results)
        snapshot = self._snapshot(results[0], inputs[len(inputs) - len(values) :])
        sleep(_SETTLING_S)
        if not all(map(same_bits, at_return, _probes(results))):
            raise RuntimeError("its output changed after the call had returned. Wait for all threads first")
        return seconds, snapshot


def _settings() -> str:
    return f"{torch.get_num_threads()} threads and {tf32_policy()}"


def _has_lost(samples: Samples) -> bool:
    """Stopping only for losses cannot make a false win likelier."""
    if len(samples["candidate"]) < ROUNDS_TO_LOSE:
        return False
    return paired_speedup(samples["reference"], samples["candidate"])[1][1] < _CLEAR_LOSS


def _is_open(samples: Samples) -> bool:
    """It looks like a gain, and noise keeps the interval from saying so."""
    speedup, (low, _) = paired_speedup(samples["reference"], samples["candidate"])
    return speedup > _LIKELY_GAIN and low <= PLACEMENT_NOISE


def _probes(result: Any) -> list[torch.Tensor]:
    """A few elements from all over each output, read faster than a thread could finish writing them."""
    tensors = (leaf for leaf in leaves(result).values() if isinstance(leaf, torch.Tensor))
    return [tensor.reshape(-1)[:: 1 + tensor.numel() // 257].clone() for tensor in tensors]


def _ignoring_inputs(replay: Callable[[], Any]) -> Side:
    return lambda *_: replay()
