"""Runs a model under Dynamo, and records each graph and what it is called with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from autokernel.capture.lowering import UnfaithfulError, lower
from autokernel.capture.symbols import Symbols
from autokernel.runtime.fingerprint import fingerprint


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, even if they overlap or leave gaps."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, UnfaithfulError) else f"{type(error).__name__}: {line}"


def python_after(dynamo_graph: fx.GraphModule) -> str | None:
    """Where and why Dynamo ended the graph before its function returned."""
    why: Any = getattr(dynamo_graph, "compile_subgraph_reason", None)
    if not (why and why.graph_break and why.user_stack):
        return None
    frame, reason = why.user_stack[-1], why.reason.strip().partition("\n")[0]
    reason = "a branch on data" if reason.startswith("generic_jump") else reason[:200]
    return f"{Path(frame.filename).name}:{frame.lineno}: {reason}"


@dataclass
class Recording:
    dynamo_graph: fx.GraphModule
    aten_graph: fx.GraphModule
    for_gpu: bool
    symbols: Symbols
    # The arguments of each call. Later calls keep their own weights, and share the rest with the first.
    calls: list[list[torch.Tensor]] = field(default_factory=list)
    input_positions: set[int] = field(default_factory=set)  # those that held anything but a weight


class Recorder:
    """A Dynamo back end that runs each graph as it is."""

    def __init__(self, weight_names: Mapping[int, str], for_gpu: bool, neutral: bool) -> None:
        self.weight_names, self._for_gpu, self._neutral = weight_names, for_gpu, neutral
        self.recordings: dict[str, Recording] = {}
        self.refusals: dict[str, str] = {}

    def __call__(self, dynamo_graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        key = fingerprint(dynamo_graph, example_inputs)
        if key not in self.recordings:
            try:
                symbols = Symbols(example_inputs)
                aten_graph = lower(dynamo_graph, example_inputs, self._neutral)
                symbols.lowered(aten_graph.graph)
                self.recordings[key] = Recording(dynamo_graph, aten_graph, self._for_gpu, symbols)
            except Exception as error:  # whatever stops one graph must not cost the others
                self.refusals[key] = first_line(error)
                return dynamo_graph.forward

        def run(*arguments: torch.Tensor) -> Any:
            self._record(self.recordings[key], arguments)
            return dynamo_graph.forward(*arguments)

        return run

    def _record(self, recording: Recording, arguments: Sequence[torch.Tensor]) -> None:
        kept = list(arguments)
        for position, argument in enumerate(arguments):
            if id(argument) not in self.weight_names:
                recording.input_positions.add(position)
                if recording.calls:
                    kept[position] = recording.calls[0][position]
                elif isinstance(argument, torch.Tensor):
                    kept[position] = snapshot(argument)
        recording.calls.append(kept)
