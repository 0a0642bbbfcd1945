"""The arithmetic and the memory traffic that a region cannot avoid."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.operators import base, is_attention, op_name, operand, value
from autokernel.capture.regions import Region
from autokernel.core.profile import Ceilings
from autokernel.runtime.tf32 import tf32_allowed

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
GATHERS = {"embedding", "gather", "index", "index_select"}


class Cost(NamedTuple):
    flops: int
    weight_bytes: int
    activation_bytes: int
    arithmetic: str = ""  # the key of its ceiling among a GPU's


def region_cost(region: Region) -> Cost:
    read = {node: _bytes_read(node, region.operators) for node in region.sources}
    written = sum(distinct_bytes(value(node)) for node in region.outputs)
    return Cost(
        flops=sum(map(_flops, region.operators)),
        weight_bytes=sum(read[node] >> (node in region.graph.narrow_weights) for node in region.weights),
        activation_bytes=sum(read[node] for node in region.inputs) + written,
        arithmetic=_arithmetic(max(region.operators, key=_flops)),
    )


def working_set_bytes(graphs: Sequence[CapturedGraph]) -> int:
    """The bytes of weights and constants that one call of the model reads. A tied weight counts once."""
    read: dict[object, int] = {}
    for graph in graphs:
        operators = [node for node, kind in graph.kinds.items() if kind == "compute"]
        uses: dict[fx.Node, list[fx.Node]] = {}
        for operator in operators:
            for source in filter(graph.is_fixed, set(map(base, operator.all_input_nodes))):
                uses.setdefault(source, []).append(operator)
        positions = {node: position for position, node in enumerate(graph.kinds)}
        for source, readers in uses.items():
            is_argument = source.op == "placeholder"
            for key in [id(call[positions[source]]) for call in graph.calls] if is_argument else [source]:
                read[key] = max(read.get(key, 0), _bytes_read(source, readers))
    return sum(read.values())


def roofline(
    cost: Cost, ceilings: Ceilings, working_set: int, cache: int
) -> tuple[float, Literal["compute", "memory"]]:
    """The least time in milliseconds, and the ceiling that sets it."""

    def rate(footprint: int) -> float:
        return ceilings.memory_bytes_per_s if footprint > cache else ceilings.cache_bytes_per_s

    compute_s = cost.flops / ceilings.flops_by_dtype.get(cost.arithmetic, ceilings.flops_per_s)
    memory_s = cost.weight_bytes / rate(working_set) + cost.activation_bytes / rate(cost.activation_bytes)
    return max(compute_s, memory_s) * 1e3, "compute" if compute_s > memory_s else "memory"


def _arithmetic(node: fx.Node) -> str:
    dtype = str(value(node).dtype).removeprefix("torch.")
    allowed = tf32_allowed().convolutions if op_name(node) == "convolution" else tf32_allowed().matmuls
    return "tf32" if dtype == "float32" and allowed else dtype


def attention_flops(
    query: Sequence[int],
    key: Sequence[int],
    values: Sequence[int],
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> int:
    """From shapes, with the arguments of the CPU's operator, for which torch has no formula."""
    # Grouped keys and values cost as much as one of each per query head.
    flops = sdpa_flop_count(*((*query[:-2], *shape[-2:]) for shape in (query, key, values)))
    rows, keys = query[-2], key[-2]
    seen = sum(min(row + 1, keys) for row in range(rows)) if is_causal else rows * keys
    return flops * seen // max(1, rows * keys)


def _flops(node: fx.Node) -> int:
    if is_attention(node):
        query, key, values = (value(operand(node, name)).shape for name in ("query", "key", "value"))
        return attention_flops(query, key, values, is_causal=bool(operand(node, "is_causal")))
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    formula = flop_registry.get(getattr(node.target, "overloadpacket", None))
    return formula(*args, **kwargs, out_val=node.meta["val"]) if formula else 0


def _bytes_read(source: fx.Node, operators: Sequence[fx.Node]) -> int:
    """Slices and gathers read only a part."""
    parts = (
        operator if op_name(operator) in GATHERS and view is operator.args[0] else view
        for operator in operators
        for view in operator.all_input_nodes
        if base(view) is source
    )
    return min(distinct_bytes(value(source)), sum(distinct_bytes(value(part)) for part in parts))


def distinct_bytes(tensor: torch.Tensor) -> int:
    distinct = (size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return math.prod(distinct) * tensor.element_size()
