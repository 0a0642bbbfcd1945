"""Writes regions out as standalone KernelBench files, with the tensors that they met."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import torch
from torch.fx import Node

from autokernel.capture.domains import is_mask, valid_range
from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.recording import snapshot
from autokernel.capture.regions import Region
from autokernel.capture.replay import Replay
from autokernel.capture.tensors import spec_of, store, without_overlap
from autokernel.core.problem import Problem, StoredTensor

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autokernel.capture", ""),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def write_problems(regions: Sequence[Region], folder: Path, working_set_bytes: int) -> dict[str, Problem]:
    """One problem per region, by id."""
    problems = {}
    for graph in dict.fromkeys(region.graph for region in regions):
        own = [region for region in regions if region.graph is graph]
        tensors = _real_tensors(graph, {node for region in own for node in region.sources})
        files = {node: store(tensor, folder) for node, tensor in tensors.items()}
        for region in own:
            stored = {node: _describe(region, node, tensors[node], files[node]) for node in region.sources}
            problems[region.id] = problem = Problem(
                folder=folder,
                file=f"{region.name}_{region.id}.py",
                inputs=tuple(stored[node] for node in region.inputs),
                state={f"w{index}": stored[node] for index, node in enumerate(region.weights)},
                working_set_bytes=working_set_bytes,
            )
            problem.path.write_text(_source(region, tensors, stored), encoding="utf-8")
    return problems


def _real_tensors(graph: CapturedGraph, nodes: set[Node]) -> dict[Node, torch.Tensor]:
    wanted = {graph.names[node]: node for node in nodes}
    tensors = {}

    def keep(name: str, tensor: torch.Tensor, _: float) -> None:
        if name in wanted:
            tensors[wanted[name]] = without_overlap(
                snapshot(tensor) if name in graph.record.written else tensor
            )

    Replay(graph.record)(graph.arguments(), keep)
    return tensors


def _describe(region: Region, node: Node, tensor: torch.Tensor, file: str) -> StoredTensor:
    return StoredTensor(
        file=file,
        spec=spec_of(tensor),
        valid_range=valid_range(region, node, tensor),
        is_mask=is_mask(region, node, tensor),
    )


def _source(region: Region, tensors: Mapping[Node, torch.Tensor], stored: Mapping[Node, StoredTensor]) -> str:
    made = {node: stand_in(tensors[node], stored[node], node in region.weights) for node in region.sources}
    return problem_source(
        name=region.name,
        definitions="import torch\n\naten = torch.ops.aten",
        weights=[(made[node], isinstance(tensors[node], torch.nn.Parameter)) for node in region.weights],
        arguments=[region.local_names[node] for node in region.inputs],
        inputs=[made[node] for node in region.inputs],
        lines=region.lines,
    )


def problem_source(
    name: str,
    definitions: str,
    arguments: Sequence[str],
    inputs: Sequence[str],
    lines: Sequence[str],
    weights: Sequence[tuple[str, bool]] = (),
) -> str:
    """Each of `weights` is its source, and whether it is a parameter."""
    sources = [*inputs, *(source for source, _ in weights)]
    return _TEMPLATES.get_template("problem.py.j2").render(
        name=name,
        definitions=definitions,
        weights=weights,
        arguments=arguments,
        inputs=inputs,
        lines=lines,
        needs_strided=any(source.startswith("strided") for source in sources),
    )


def stand_in(tensor: torch.Tensor, stored: StoredTensor, is_weight: bool) -> str:
    """Source for a tensor of the same layout and domain, for use without the stored one."""
    shape = stored.spec.shape
    options = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    if stored.is_mask:
        source = f"torch.full({shape}, {tensor.max().nan_to_num().item()}{options})"
    elif stored.valid_range:
        source = f"torch.randint({stored.valid_range[0]}, {stored.valid_range[1] + 1}, {shape}{options})"
    elif tensor.min() > 0:  # such as a variance or a divisor
        source = f"torch.rand({shape}{options}) + 0.5"
    elif is_weight and len(shape) > 1:
        source = f"torch.randn({shape}{options}) * {math.prod(shape[1:]) ** -0.5:.3g}"
    else:
        source = f"torch.randn({shape}{options})"
    row_major = torch.empty(shape, device="meta").stride()
    return source if stored.spec.strides == row_major else f"strided({source}, {stored.spec.strides})"
