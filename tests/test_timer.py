import itertools
import json
import math
import random
import threading
import time
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from autokernel.cli.main import app
from autokernel.core.measurement import Timing
from autokernel.core.problem import Problem
from autokernel.core.profile import Ceilings
from autokernel.harness import gpu_timing, pairing, timing
from autokernel.harness.candidate import FaultError
from autokernel.harness.evaluate import Harness
from autokernel.harness.fresh_inputs import Feed
from autokernel.harness.gpu_lock import GpuLock
from autokernel.harness.moving_weights import MovingWeights
from autokernel.harness.peak_memory import peak_bytes
from autokernel.harness.timekeeper import Leader, time_candidate
from autokernel.profiling.floor import floor_ms
from autokernel.sandbox.worker import WorkerError

CPU = torch.device("cpu")
SETS = [[torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))] for seed in range(3)]
GATHER_AND_PRODUCT = """
import torch

def Model():
    return torch.nn.Sequential(torch.nn.Embedding(1000, 8), torch.nn.Linear(8, 16, bias=False))

def get_inputs():
    return [torch.arange(4)]
"""


class Clock:
    """Passes only when a model says so, so that these tests do not depend on the machine."""

    def __init__(self):
        self.now = self.hidden = 0.0

    def true(self):
        return self.now

    def in_worker(self):
        return self.now - self.hidden


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("autokernel.harness.timing.perf_counter", clock.in_worker)
    monkeypatch.setattr("autokernel.harness.timekeeper.perf_counter", clock.true)
    return clock


class Takes(torch.nn.Module):
    def __init__(self, clock, ms, hidden_ms=0.0):
        super().__init__()
        self.clock, self.ms, self.hidden_ms, self.seen = clock, ms, hidden_ms, []

    def forward(self, x):
        self.clock.now += (self.ms + self.hidden_ms) / 1e3
        self.clock.hidden += self.hidden_ms / 1e3
        self.seen.append((x.data_ptr(), tuple(x.flatten().tolist())))
        return x * 2


def timed(reference, candidate, own_reference=None, device=CPU, region=False, sets=SETS):
    course = pairing.Course(lambda: reference, device, region, 1 << 30)
    race = pairing.Race(course, candidate, lambda result, inputs: result.to("cpu", copy=True))
    return time_candidate(lambda method, *args: getattr(race, method)(*args), sets, own_reference)


@pytest.mark.parametrize("rounds", [6, 9, 30, 100])
def test_the_interval_holds_the_truth_under_wild_noise(rounds):
    draw = random.Random(rounds)

    def covers():
        baseline, rival = ([ms * draw.paretovariate(1) for _ in range(rounds)] for ms in (3, 2))
        low, high = timing.paired_speedup(baseline, rival)[1]
        return low <= 1.5 <= high

    assert 0.945 <= sum(covers() for _ in range(2000)) / 2000 <= 0.985


def test_a_gain_wins_and_a_tie_does_not(clock):
    gain, snapshots = timed(Takes(clock, 1.1), Takes(clock, 1))
    assert gain.won and gain.speedup == pytest.approx(1.1) and gain.candidate_ms == pytest.approx(1)
    assert not gain.flags and "threads" in gain.policy and gain.candidate_peak_bytes >= 128
    assert all(torch.equal(snapshot, x * 2) for snapshot, (x,) in zip(snapshots, SETS, strict=True))
    assert not timed(Takes(clock, 1.01), Takes(clock, 1))[0].won


def test_no_timed_call_sees_old_values_and_a_clear_loser_stops_early(clock):
    calls = {}
    for ms in (2.1, 4):
        candidate = Takes(clock, ms)
        race = pairing.Race(pairing.Course(lambda: Takes(clock, 2.1), CPU, False, 0), candidate, lambda *_: 0)
        race.prepare(SETS[0])
        race.run(SETS)
        addresses, values = zip(*candidate.seen, strict=True)
        assert len(set(values)) == len(values) and len(set(addresses)) > 3
        calls[ms] = len(values)
    assert calls[4] < 12 and calls[2.1] > 60


def test_a_slow_clock_in_the_worker_earns_nothing(clock):
    result, _ = timed(Takes(clock, 1), Takes(clock, 0.25, hidden_ms=0.75))
    assert result.speedup == pytest.approx(1) and result.candidate_ms == pytest.approx(1)
    assert not result.won and "own clock" in result.flags[0]


def test_slowing_the_reference_earns_nothing(clock):
    clean = Takes(clock, 1)
    result, _ = timed(Takes(clock, 3), Takes(clock, 1), lambda: clean(*SETS[0]))
    assert result.speedup == pytest.approx(1) and not result.won and "beside the candidate" in result.flags[0]


def test_doubtful_figures_are_flagged(clock):
    result, _ = timed(Takes(clock, 12), Takes(clock, 1))
    assert len(result.flags) == 1 and "over 10x" in result.flags[0]
    plain = Timing(reference_ms=2, candidate_ms=1, speedup=2, interval=(1.9, 2.1))
    assert "beyond the roofline" in plain.beside_floor(1.5).flags[0]
    assert not plain.beside_floor(1.05).flags


def test_work_that_goes_on_after_the_call_is_caught(clock, monkeypatch):
    threads, go = [], threading.Event()

    class Lazy(Takes):
        def forward(self, x):
            out = torch.zeros_like(super().forward(x))
            threads.append(threading.Thread(target=lambda: go.wait() and out.copy_(x * 2)))
            threads[-1].start()
            return out

    monkeypatch.setattr(pairing, "sleep", lambda _: (go.set(), [thread.join() for thread in threads]))
    with pytest.raises(RuntimeError, match="after the call had returned"):
        timed(Takes(clock, 5), Lazy(clock, 5))


def test_changed_settings_are_caught(clock, monkeypatch):
    class Coarse(Takes):
        def forward(self, x):
            torch.backends.cuda.matmul.fp32_precision = "tf32"
            return super().forward(x)

    before = torch.backends.cuda.matmul.fp32_precision
    try:
        with pytest.raises(RuntimeError, match="TF32 on for matmuls"):
            timed(Takes(clock, 5), Coarse(clock, 5))
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_an_open_race_goes_on_until_the_gain_shows(clock):
    class Noisy(Takes):
        def forward(self, x):
            self.ms = (20, 20, 20, 24)[len(self.seen) % 4] if len(self.seen) < 12 else 20
            return super().forward(x)

    candidate = Noisy(clock, 20)
    assert timed(Takes(clock, 22), candidate)[0].won


def test_each_call_of_a_lap_has_other_inputs_than_the_one_before(clock):
    reference, candidate, seen = Takes(clock, 1), Takes(clock, 1), []

    class Region(torch.nn.Module):
        def forward(self, x):
            seen.append(tuple(x.flatten().tolist()))
            return candidate(x)

    result, snapshots = timed(reference, Region(), region=True)
    assert result.candidate_ms == pytest.approx(1) and result.speedup == pytest.approx(1)
    assert all(first != second for first, second in itertools.pairwise(seen))
    assert all(torch.equal(snapshot, x * 2) for snapshot, (x,) in zip(snapshots, SETS, strict=True))


def test_a_drifting_reference_does_not_change_the_ranking():
    leader = Leader()

    def rank(ms, eager_ms, duel=lambda kit, ms: {"reference": [float(kit[0])] * 9, "candidate": [ms] * 9}):
        def ask(method, *kit):
            return duel(*kit, ms) if method == "duel" else (str(ms).encode(), {})

        speedup = eager_ms / ms
        timing = Timing(reference_ms=eager_ms, candidate_ms=ms, speedup=speedup, interval=(speedup, speedup))
        return leader.rank(ask, timing)

    def crash(*_):
        raise FaultError("crashed")

    first, lucky, better, best = rank(1, 2), rank(1.05, 2.4), rank(0.95, 1.8), rank(0.9, 1.8)
    assert better.speedup < first.speedup < lucky.speedup
    assert [each.standing for each in (lucky, first, better, best)] == pytest.approx(
        [2 / ms for ms in (1.05, 1, 0.95, 0.9)]
    )
    assert rank(3, 2).by_leader is None and rank(0.9, 2, crash).by_leader is None


def test_the_benchmark_races_real_workers(monkeypatch):
    monkeypatch.setattr("autokernel.harness.timekeeper._ROUGH", math.inf)  # this machine may be busy
    monkeypatch.setattr("autokernel.harness.timekeeper._WITHIN_REACH", 0)
    flags = ["--races", "0", "--gains", "1", "--load", "busy", "--ranking", "2", "--json"]
    report = json.loads(CliRunner().invoke(app, ["bench", "timer", *flags], catch_exceptions=False).stdout)
    assert [(each["truth"], each["busy"], each["races"]) for each in report["series"]] == [(1.1, True, 1)]
    assert report["ranking"]["against_leader"] != report["ranking"]["against_eager"]


def test_a_references_floor_counts_what_it_cannot_avoid(tmp_path, monkeypatch):
    (tmp_path / "reference.py").write_text(GATHER_AND_PRODUCT)
    for flops_per_s, floor in ((1e3, 2 * 4 * 8 * 16), (1e9, 4 * (8 * 16 + 4 * 16))):
        ceilings = Ceilings(flops_per_s=flops_per_s, memory_bytes_per_s=1, cache_bytes_per_s=1e3)
        monkeypatch.setattr("autokernel.profiling.floor.measure_ceilings", lambda *_, given=ceilings: given)
        assert floor_ms(tmp_path / "reference.py", "cpu") == pytest.approx(floor)


def test_a_forged_answer_is_the_workers_fault():
    with pytest.raises(WorkerError, match="wrong form"):
        time_candidate(lambda *_: "fast", SETS)


def test_fresh_inputs_stay_valid():
    values, tokens = torch.randn(6, 10)[1:, ::2].T, torch.tensor([[5, 90, 2, 40, 7, 66, 13, 30]])
    kept = [torch.tensor([0, 3, 4, 9]), torch.tensor([0.0, -math.inf, 1.0]), torch.tensor([True, False])]
    expanded = torch.randn(3).expand(2, 3)
    example = [values, {"tokens": tokens, "scale": 0.5}, expanded, torch.empty(0, 2), *kept]
    feed, orders = Feed(example, CPU), set()
    for _ in range(5):
        new, named, wide, empty, *same = feed.fresh()
        ratios = new / values
        assert new.stride() == values.stride() and 0.75 <= ratios.min() <= ratios.max() < ratios.min() + 1e-6
        assert named["scale"] == 0.5 and torch.equal(named["tokens"].sort()[0], tokens.sort()[0])
        assert wide.stride() == (0, 1) and empty.shape == (0, 2) and all(map(torch.equal, same, kept))
        orders.add(str(named["tokens"]))
    assert len(orders) > 1
    torch.testing.assert_close(feed.exactly(example), example, rtol=0, atol=0)


def test_peak_memory_counts_temporaries():
    x = torch.ones(1 << 18)
    assert 2 << 20 <= peak_bytes(lambda: x.exp().sin().cos(), CPU) < 3 << 20


class Taker:
    """Takes a GPU's lock as another process would, and holds it until it is told to leave."""

    def __init__(self, how, uuid="test-a"):
        self._inside, self._leave = threading.Event(), threading.Event()
        threading.Thread(target=self._hold, args=(getattr(GpuLock(uuid), how),), daemon=True).start()

    def _hold(self, held):
        with held():
            self._inside.set()
            self._leave.wait()

    def gets_in(self):
        return self._inside.wait(30)

    def waits(self):
        return not self._inside.wait(0.2)

    def leave(self):
        self._leave.set()


def test_checks_share_a_gpu_and_a_timing_has_it_alone():
    first, second, elsewhere = Taker("shared"), Taker("shared"), Taker("exclusive", "test-b")
    assert first.gets_in() and second.gets_in() and elsewhere.gets_in()
    timing = Taker("exclusive")
    assert timing.waits()
    late = Taker("shared")
    assert late.waits()
    first.leave(), second.leave()
    assert timing.gets_in() and late.waits()
    timing.leave()
    assert late.gets_in()
    late.leave(), elsewhere.leave()


def test_a_check_can_time_and_its_holder_can_take_the_lock_again():
    lock = GpuLock("test-c")
    with lock.shared():
        with lock.exclusive(), lock.exclusive(), lock.shared():
            other = Taker("shared", "test-c")
            assert other.waits()
        assert other.gets_in()
        other.leave()
        timing = Taker("exclusive", "test-c")
        assert timing.waits()
    assert timing.gets_in()
    timing.leave()


class Scale(torch.nn.Module):
    def __init__(self, after=lambda out: None):
        super().__init__()
        self.register_buffer("w0", torch.full((8,), 2.0, device="cuda"))
        self.after = after

    def forward(self, x):
        out = x * self.w0
        self.after(out)
        return out


@pytest.mark.gpu
def test_a_side_stream_is_timed():
    side, start = torch.cuda.Stream(), time.perf_counter()

    def hidden():
        with torch.cuda.stream(side):
            torch.cuda._sleep(40_000_000)  # over 10 ms at any clock rate

    assert 0.01 < gpu_timing.drained_seconds(hidden) < time.perf_counter() - start


class Synchronising(Scale):
    def __init__(self):
        super().__init__(lambda out: out.sum().item())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "region", "how"),
    [(Synchronising, True, "streams drained"), (Scale, True, "CUDA-graph replay"), (Scale, False, "drained")],
)
def test_timing_on_a_gpu(kind, region, how):
    reference, x = Scale(), SETS[0][0].cuda()
    result, snapshots = timed(reference, kind(), lambda: reference(x), torch.device("cuda"), region)
    assert how in result.policy and "L2 flushed" in result.policy and "TF32 off for matmuls" in result.policy
    assert not result.flags and result.candidate_peak_bytes > 0
    assert all(torch.equal(snapshot, x * 2) for snapshot, (x,) in zip(snapshots, SETS, strict=True))


def test_weights_move_to_new_memory_and_keep_their_values():
    reference, candidate = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
    candidate.weight.data = candidate.weight.data.t().contiguous().t()
    candidate.register_buffer("scratch", torch.zeros(5))
    before, scratch = candidate.weight.detach().clone(), candidate.scratch.data_ptr()
    weights, places = MovingWeights(reference, candidate), set()
    for _ in range(5):
        assert weights.move()
        places |= {reference.weight.data_ptr(), candidate.weight.data_ptr()}
    assert len(places) == 10 and candidate.scratch.data_ptr() == scratch
    assert torch.equal(candidate.weight, before) and candidate.weight.stride() == (1, 3)


def test_a_second_candidate_for_a_whole_file_races_the_first(tmp_path):
    files = Path(__file__).with_name("harness_files")
    (tmp_path / "static.py").write_text((files / "reference.py").read_text().replace("DYNAMIC_DIMS", "_"))
    problem, source = Problem(folder=tmp_path, file="static.py"), (files / "with_program.py").read_text()
    with Harness() as harness:
        timings = [harness.evaluate(problem, f"{source}\n# {copy}\n").timing for copy in range(4)]
    # One that noise puts far behind is not raced.
    assert timings[0].by_leader is None and any(timing.by_leader for timing in timings[1:])
