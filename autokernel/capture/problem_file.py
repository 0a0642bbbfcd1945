"""Writes regions out as standalone KernelBench files, with the tensors that they met."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch.fx import Node

from autokernel.capture.domains import is_mask, valid_range
from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.recording import snapshot
from autokernel.capture.regions import Region
from autokernel.capture.replay import Replay
from autokernel.capture.templates import TEMPLATES
from autokernel.capture.tensors import spec_of, store, without_overlap
from autokernel.core.problem import Problem, StoredTensor
from autokernel.runtime.memory import strides_of
from autokernel.runtime.program import Buffer


def write_problems(
    regions: Sequence[Region], folder: Path, working_set_bytes: int, shares_weights: bool = False
) -> dict[str, Problem]:
    """One problem per region, by id. With `shares_weights`, graphs for other sizes read the same weights."""
    problems = {}
    for graph in dict.fromkeys(region.graph for region in regions):
        own = [region for region in regions if region.graph is graph]
        tensors = _real_tensors(graph, {node for region in own for node in (*region.sources, *region.rulers)})
        files = {node: store(tensor, folder) for node, tensor in tensors.items()}
        for region in own:
            stored = {node: _describe(region, node, tensors[node], files[node]) for node in region.sources}
            stored |= {
                n: StoredTensor(file=files[n], spec=spec_of(tensors[n]), is_mask=True) for n in region.rulers
            }
            problems[region.id] = problem = Problem(
                folder=folder,
                file=f"{region.name}_{region.id}.py",
                inputs=tuple(stored[node] for node in (*region.inputs, *region.rulers)),
                state={f"w{index}": stored[node] for index, node in enumerate(region.weights)},
                working_set_bytes=working_set_bytes,
            )
            problem.path.write_text(_source(region, tensors, stored, shares_weights), encoding="utf-8")
    return problems


def _real_tensors(graph: CapturedGraph, nodes: set[Node]) -> dict[Node, torch.Tensor]:
    wanted = {graph.names[node]: node for node in nodes}
    tensors = {}

    def keep(name: str, tensor: torch.Tensor | int, _: float) -> None:
        if name in wanted:
            tensor = torch.zeros(tensor, dtype=torch.bool) if isinstance(tensor, int) else tensor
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


def _source(
    region: Region,
    tensors: Mapping[Node, torch.Tensor],
    stored: Mapping[Node, StoredTensor],
    shares_weights: bool,
) -> str:
    made = {node: stand_in(tensors[node], stored[node], node in region.weights) for node in stored}
    inputs = [*region.inputs, *region.rulers]
    constants = [f"DYNAMIC_DIMS = {region.dynamic_dims}"] * bool(region.dynamic_dims)
    constants += ["SHARES_WEIGHTS = True"] * (shares_weights and bool(region.weights))
    narrow = [f"w{n}" for n, node in enumerate(region.weights) if node in region.graph.narrow_weights]
    constants += [f"FITS_BFLOAT16 = {narrow}"] * bool(narrow)
    return problem_source(
        name=region.name,
        definitions="\n".join(["import torch\n\naten = torch.ops.aten", *constants]),
        weights=[(made[node], isinstance(tensors[node], torch.nn.Parameter)) for node in region.weights],
        arguments=[f"x{index}" for index in range(len(inputs))],
        inputs=[made[node] for node in inputs],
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
    return TEMPLATES.get_template("problem.py.j2").render(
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
    row_major = strides_of(Buffer(shape))
    return source if stored.spec.strides == row_major else f"strided({source}, {stored.spec.strides})"
