"""Groups equal regions into hotspots, and ranks them by what winning each would give."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.problem_file import write_problems
from autokernel.capture.regions import Region, cut_regions
from autokernel.core.graph import TensorSpec
from autokernel.core.profile import Ceilings, Hotspot
from autokernel.profiling.cost import region_cost, roofline, working_set_bytes
from autokernel.profiling.machine import cache_bytes
from autokernel.profiling.measure import Times

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?: {4}(.*))?')
_TORCH = Path(torch.__file__).parent


def rank_hotspots(
    graphs: Sequence[CapturedGraph],
    times: Times,
    ceilings: Ceilings,
    folder: Path,
    device: torch.device,
    shapes_vary: bool = False,
) -> list[Hotspot]:
    equal: dict[str, list[Region]] = {}
    for graph in graphs:
        for region in cut_regions(graph):
            equal.setdefault(region.id, []).append(region)
    working_set = working_set_bytes(graphs)
    problems = write_problems([regions[0] for regions in equal.values()], folder, working_set, shapes_vary)
    hotspots, whole_ms = [], times.whole_ms
    for regions in equal.values():
        first = regions[0]
        calls = sum(region.graph.record.calls for region in regions)
        total_ms = times.total_ms(regions)
        cost = region_cost(first)
        floor_ms, bound = roofline(cost, ceilings, working_set, cache_bytes(device))
        hotspots.append(
            Hotspot(
                id=first.id,
                name=first.name,
                grain="coarse" if first.parts else "fine",
                parts=tuple(part.id for part in first.parts),
                occurrences=tuple(region.occurrence() for region in regions),
                problem=problems[first.id].model_copy(update={"device": str(device)}),
                calls=calls,
                share=total_ms / whole_ms,
                eager_ms=total_ms / calls,
                floor_ms=floor_ms,
                flops=cost.flops,
                bytes=cost.weight_bytes + cost.activation_bytes,
                bound=bound,
                shapes=tuple(_shape(first.spec(node)) for node in first.sources),
                source_lines=_source_lines(regions),
                host_ms=times.host_ms(regions) / calls if times.gpu else None,
            )
        )
    return sorted(hotspots, key=lambda hotspot: -hotspot.amdahl_speedup)


def _shape(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def _source_lines(regions: Sequence[Region]) -> tuple[str, ...]:
    """For each operator, the innermost line that is not torch's own."""
    lines = []
    for trace in dict.fromkeys(node.stack_trace or "" for region in regions for node in region.operators):
        frames = [frame for frame in _FRAME.findall(trace) if not Path(frame[0]).is_relative_to(_TORCH)]
        lines += [f"{Path(file).name}:{number}: {code.strip()}" for file, number, code in frames[-1:]]
    return tuple(dict.fromkeys(lines))
