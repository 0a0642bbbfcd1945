"""The whole benchmark, and its plot."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from autokernel.bench.search.contest import DEFAULT, ENTRANTS, NEAR, Region, Repeat, compare, repeat
from autokernel.bench.search.playing import RANDOM
from autokernel.bench.search.replay import Replay, time_replay
from autokernel.bench.search.table import Table
from autokernel.core.progress import Progress
from autokernel.core.record import Record
from autokernel.search.policies import POLICIES

_COLUMNS = 4


class Overall(Record):
    """Means over all regions and seeds."""

    policy: str
    candidates_to_near: float
    of_random: float  # those candidates over random sampling's
    reached: float
    of_best: float  # the speed held at the end over the best known


class Report(Record):
    hardware: tuple[str, ...]  # on which the tables were measured
    seeds: int
    candidates: int
    default: str
    policies: tuple[Overall, ...]  # the winner first
    regions: tuple[Region, ...]
    memory: tuple[Repeat, ...]
    replays: tuple[Replay, ...]  # timed on this machine


def run(tables: Sequence[Table], seeds: int, budget: int, replayed: int, progress: Progress) -> Report:
    regions, by_model = [], defaultdict(list)
    for table in tables:
        with progress.step(f"Searching {table.name}"):
            regions.append(compare(table, seeds, budget))
        by_model[table.model].append(table)
    with progress.step("Searching each model twice"):
        memory = [repeat(group, seeds) for group in by_model.values()]
    replays = []
    sizes = [*((policy, replayed) for policy in POLICIES), (DEFAULT, 10 * replayed)]
    for policy, candidates in sizes if replayed else ():
        with progress.step(f"Writing and replaying {candidates} candidates of {policy}"):
            replays.append(time_replay(tables, policy, candidates))
    machines = (table.hardware for table in tables)
    return Report(
        hardware=tuple(dict.fromkeys(f"{h.name}, {h.details}" for h in machines)),
        seeds=seeds,
        candidates=budget,
        default=DEFAULT,
        policies=tuple(
            sorted((_overall(regions, policy) for policy in ENTRANTS), key=lambda o: o.candidates_to_near)
        ),
        regions=tuple(regions),
        memory=tuple(memory),
        replays=tuple(replays),
    )


def _overall(regions: Sequence[Region], policy: str) -> Overall:
    def needed(entrant: str) -> float:
        return statistics.fmean(region.standings[entrant].candidates_to_near for region in regions)

    return Overall(
        policy=policy,
        candidates_to_near=needed(policy),
        of_random=needed(policy) / needed(RANDOM),
        reached=statistics.fmean(region.standings[policy].reached for region in regions),
        of_best=statistics.fmean(r.standings[policy].curve[-1] / r.best_speedup for r in regions),
    )


def plot(report: Report, file: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(_COLUMNS, len(report.regions))
    rows = -(-len(report.regions) // columns)
    figure = Figure(figsize=(max(9, 3.4 * columns), 2.6 * rows + 0.8), layout="constrained")
    for position, region in enumerate(report.regions, start=1):
        axes = figure.add_subplot(rows, columns, position, xlabel="Candidates", ylabel="Speedup over eager")
        axes.set_title(region.name, fontsize=9, parse_math=False)
        for policy, standing in region.standings.items():
            style = {"color": "gray", "linestyle": "--"} if policy == RANDOM else {}
            axes.plot(range(1, 1 + report.candidates), standing.curve, label=policy, **style)  # type: ignore[arg-type]
        axes.axhspan(
            NEAR * region.best_speedup, region.best_speedup, color="0.9", label="within 3% of the best"
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(ENTRANTS) + 1)
    figure.suptitle(f"Means of {report.seeds} seeds. {'; '.join(report.hardware)}", parse_math=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=80)
