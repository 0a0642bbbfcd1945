"""Names the work inside and between captured graphs that no kernel can replace."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch._ops import OpOverload

from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.operators import is_custom, is_getitem
from autokernel.core.graph import Occurrence

_MOST_BREAKS = 5


def left_out(graphs: Sequence[CapturedGraph], regions: Collection[Occurrence]) -> Iterator[str]:
    breaks = list(dict.fromkeys(graph.python_after for graph in graphs if graph.python_after))
    yield from (f"No kernel can span the Python at {place}" for place in breaks[:_MOST_BREAKS])
    if len(breaks) > _MOST_BREAKS:
        yield f"Python runs between the graphs in {len(breaks) - _MOST_BREAKS} more places."
    covered = {(region.graph, member) for region in regions for member in region.members}
    by_reason: dict[str, set[str]] = {}
    for graph in graphs:
        for node, name in graph.names.items():
            is_covered = (graph.record.fingerprint, name) in covered
            if not (is_covered or is_getitem(node)) and (reason := _reason(node.target, graph.kinds[node])):
                by_reason.setdefault(reason, set()).add(str(node.target).removesuffix(".default"))
    for reason, names in by_reason.items():
        yield f"Left to PyTorch, {reason}: {', '.join(sorted(names))}."


def _reason(operator: object, kind: str) -> str | None:
    if kind == "compute":
        return "for reading no input, or an empty or complex tensor"
    if kind != "effect" or not isinstance(operator, OpOverload):
        return None
    if is_custom(operator):
        return "as custom operators"
    return "as random draws" if torch.Tag.nondeterministic_seeded in operator.tags else None
