"""Times the eager model, and each statement in its place."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.regions import Region
from autokernel.capture.replay import Replay
from autokernel.harness.timing import Contender, interleave

_SECONDS = 4


class Times(NamedTuple):
    model_ms: float
    statement_ms: dict[str, dict[str, float]]  # by fingerprint and name, for one call of the graph
    # What shares are shares of: the model's time, unless noise made its parts add up to more.
    whole_ms: float

    def region_ms(self, region: Region) -> float:
        times = self.statement_ms[region.graph.record.fingerprint]
        return sum(times[region.graph.names[node]] for node in region.members)


def measure(run_model: Contender, graphs: Sequence[CapturedGraph]) -> Times:
    """Whole graphs run in order, so each statement finds its weights as cold as in the model."""
    replays = {graph: Replay(graph.record) for graph in graphs}
    samples: dict[CapturedGraph, dict[str, list[float]]] = {graph: defaultdict(list) for graph in graphs}

    def run_graph(graph: CapturedGraph, call: int) -> None:
        own = samples[graph]
        replays[graph](graph.arguments(call), lambda name, _, seconds: own[name].append(seconds))

    def run_statements() -> None:
        for graph in graphs:
            for call in range(graph.record.calls):
                run_graph(graph, call)

    rounds = interleave({"model": run_model, "statements": run_statements}, seconds=_SECONDS, min_rounds=3)
    model_ms = statistics.median(rounds["model"])
    statement_ms = {
        graph.record.fingerprint: {
            name: statistics.median(times) * 1e3 for name, times in samples[graph].items()
        }
        for graph in graphs
    }
    parts_ms = sum(
        graph.record.calls * statement_ms[graph.record.fingerprint][statement.name]
        for graph in graphs
        for statement in graph.record.statements
        if statement.kind in ("compute", "effect")
    )
    return Times(model_ms, statement_ms, max(model_ms, parts_ms))
