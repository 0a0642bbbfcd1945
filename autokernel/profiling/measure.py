"""Times the eager model, and each statement in its place."""

import contextlib
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.regions import Region
from autokernel.capture.replay import Replay
from autokernel.core.profile import GpuActivity
from autokernel.harness.gpu_lock import exclusive
from autokernel.harness.timing import Contender, interleave
from autokernel.profiling import gpu_trace

_SECONDS = 4
_TRACED_CALLS = 3
_MOST_REPEATS = 2  # of a graph on the same weights, as in the steps of a generation
_SHORTEST_MS = 1e-6  # of a statement that launches nothing
_NO_TRACE = (
    "PyTorch's profiler saw no GPU work, so launch times and the idle share are missing, and each "
    "operator's time includes its launch. CUPTI may be missing, or in use by another profiler."
)

StatementTimes = dict[str, float]  # milliseconds for one call of the graph, by `_label`


@dataclass(frozen=True)
class Times:
    graphs: Sequence[CapturedGraph]
    model_ms: float
    statement_ms: StatementTimes  # on the device that does the work
    issue_ms: StatementTimes  # on the host
    gpu: GpuActivity | None = None
    notes: tuple[str, ...] = ()

    @property
    def whole_ms(self) -> float:
        """What shares are shares of: the model's wall time, unless noise made its parts add up to more."""
        parts_ms = sum(
            graph.record.calls * self.statement_ms[_label(graph, statement.name)]
            for graph in self.graphs
            for statement in graph.record.statements
            if statement.kind in ("compute", "effect")
        )
        return max(self.model_ms, parts_ms)

    def total_ms(self, regions: Sequence[Region]) -> float:
        return _total_ms(self.statement_ms, regions)

    def host_ms(self, regions: Sequence[Region]) -> float:
        return _total_ms(self.issue_ms, regions)


def measure(run_model: Contender, graphs: Sequence[CapturedGraph], device: torch.device) -> Times:
    """Whole graphs run in order, so each statement finds its weights as cold as in the model."""
    statements, samples = _Statements(graphs), defaultdict[str, list[float]](list)
    contenders = {
        "model": run_model,
        "statements": lambda: statements.run(lambda label, seconds: samples[label].append(seconds)),
    }
    rounds = interleave(contenders, seconds=_SECONDS, min_rounds=3, device=device)
    issue_ms = {label: statistics.median(times) * 1e3 for label, times in samples.items()}
    times = Times(graphs, statistics.median(rounds["model"]), issue_ms, issue_ms)
    if device.type != "cuda":
        return times
    with exclusive(device):
        return _on_device(times, run_model, statements)


class _Statements:
    def __init__(self, graphs: Sequence[CapturedGraph]) -> None:
        self._replays = {graph: Replay(graph.record) for graph in graphs}

    def run(
        self,
        note: Callable[[str, float], object] = lambda label, seconds: None,
        around: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        def run_graph(graph: CapturedGraph, call: int) -> None:
            self._replays[graph](
                graph.arguments(call),
                lambda name, _, seconds: note(_label(graph, name), seconds),
                lambda name: around(_label(graph, name)),
            )

        for graph in self._replays:
            repeats: Counter[tuple[int, ...]] = Counter()
            for call, arguments in enumerate(graph.calls):
                repeats[key := tuple(map(id, arguments))] += 1
                if repeats[key] <= _MOST_REPEATS:
                    run_graph(graph, call)


def _on_device(times: Times, run_model: Contender, statements: _Statements) -> Times:
    """`times` with the GPU's own times in place of the host's."""

    def traced() -> None:
        for _ in range(_TRACED_CALLS):
            with gpu_trace.span("model"):
                run_model()
            torch.cuda.synchronize()
        for _ in range(_TRACED_CALLS):
            statements.run(around=gpu_trace.span)
        torch.cuda.synchronize()

    spans = gpu_trace.launches_by_span(gpu_trace.record_trace(traced))
    model_calls = spans.pop("model", [])
    if not any(model_calls):
        return replace(times, statement_ms=_drained_ms(statements), notes=(_NO_TRACE,))
    device_ms = dict.fromkeys(times.issue_ms, _SHORTEST_MS) | {
        label: max(_SHORTEST_MS, statistics.median(map(gpu_trace.busy_ms, calls)))
        for label, calls in spans.items()
    }
    typical = sorted(model_calls, key=gpu_trace.busy_ms)[len(model_calls) // 2]
    return replace(times, statement_ms=device_ms, gpu=gpu_trace.activity(typical, times.model_ms))


def _drained_ms(statements: _Statements) -> StatementTimes:
    samples = defaultdict[str, list[float]](list)

    @contextlib.contextmanager
    def timed(label: str) -> Iterator[None]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        yield
        torch.cuda.synchronize()
        samples[label].append((time.perf_counter() - start) * 1e3)

    for _ in range(_TRACED_CALLS):
        statements.run(around=timed)
    return {label: statistics.median(times) for label, times in samples.items()}


def _total_ms(times: StatementTimes, regions: Sequence[Region]) -> float:
    return sum(
        region.graph.record.calls * times[_label(region.graph, region.graph.names[node])]
        for region in regions
        for node in region.members
    )


def _label(graph: CapturedGraph, name: str) -> str:
    return f"{graph.record.fingerprint} {name}"
