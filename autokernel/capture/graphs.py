"""Captures a model's graphs as statements, and makes sure that those reproduce them."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from unittest import mock

import torch
from torch import fx

from autokernel.capture.entries import Entries
from autokernel.capture.layout import channels_last, copying_for_group_norms, returning_like
from autokernel.capture.lowering import UnfaithfulError, inline_constants, require_own_storage, results
from autokernel.capture.model_file import ModelFile, as_call
from autokernel.capture.neutral import devices, even_out
from autokernel.capture.operators import base, is_effect, is_getitem, is_view
from autokernel.capture.printing import Namer, expression, label
from autokernel.capture.recording import Recorder, Recording, first_line, python_after, snapshot
from autokernel.capture.replay import Replay
from autokernel.capture.simplify import (
    returned_memory,
    same_layout,
    simplify,
    write_in_place,
    written_arguments,
)
from autokernel.capture.symbols import inline_sizes, sizes_named, sizes_read
from autokernel.capture.tensors import fits_bfloat16, spec_of
from autokernel.capture.variation import Probe
from autokernel.core.graph import Graph, Statement, TensorSpec
from autokernel.runtime.entry import trace

Kind = Literal["input", "weight", "constant", "view", "compute", "effect"]
_DYNAMO_NOISE = r"^[lg]_+(forward_+)?(self_+)?|(modules|parameters|buffers)_"


@dataclass(eq=False)
class CapturedGraph:
    record: Graph
    names: dict[fx.Node, str]  # arguments and statements, in order
    kinds: dict[fx.Node, Kind]
    calls: list[list[torch.Tensor]]  # the real arguments of each call
    for_gpu: bool
    python_after: str | None = None  # the place and cause of the graph break that ends it
    specs: dict[str, TensorSpec] = field(default_factory=dict)  # as they were in a real run

    def arguments(self, call: int = 0) -> list[torch.Tensor]:
        """Arguments that the graph is free to write to."""
        named = zip(self.record.arguments, self.calls[call], strict=True)
        return [snapshot(tensor) if name in self.record.written else tensor for name, tensor in named]

    @functools.cached_property
    def narrow_weights(self) -> set[fx.Node]:
        """Those of which a product on the CPU need read only half the bytes."""
        given = zip(self.kinds, self.calls[0], strict=False)
        weights = [(node, real) for node, real in given if self.kinds[node] == "weight" and not self.for_gpu]
        return {node for node, real in weights if fits_bfloat16(real)}

    def is_fixed(self, node: fx.Node) -> bool:
        return self.kinds[node] in ("weight", "constant")


class _OtherLayoutError(UnfaithfulError):
    def __init__(self, real: Sequence[object]) -> None:
        super().__init__("its ATen form lays a result out differently")
        self.real = real


class Capture(NamedTuple):
    graphs: list[CapturedGraph]
    notes: list[str]  # on what was left out
    signatures: list[str]  # of the calls that were traced


def capture_entries(file: ModelFile, model: torch.nn.Module, entries: Entries, for_gpu: bool) -> Capture:
    """`for_gpu` asks for graphs that are the same on every device, wherever the model is."""
    weight_names = _steady_weights(file, model)
    signatures: dict[str, None] = {}

    def attempt(neutral: bool) -> tuple[list[CapturedGraph], list[str]]:
        recorder = Recorder(weight_names, for_gpu, neutral)
        return _capture(file, model, entries, recorder, signatures.setdefault)

    graphs, notes = attempt(neutral=for_gpu)
    if for_gpu and notes:  # under autocast, say, only PyTorch's own choice of operators is faithful
        own_graphs, own_notes = attempt(neutral=False)
        if len(own_graphs) > len(graphs):
            graphs, notes = own_graphs, own_notes
    return Capture(graphs, notes, list(signatures))


def _capture(
    file: ModelFile,
    model: torch.nn.Module,
    entries: Entries,
    recorder: Recorder,
    note: Callable[[str], object],
) -> tuple[list[CapturedGraph], list[str]]:
    try:
        with torch.no_grad(), contextlib.ExitStack() as traced:
            for path, axes in (entries.modules or {"": {}}).items():
                module = model.get_submodule(path)
                traced.enter_context(
                    mock.patch.object(module, "forward", trace(module, recorder, axes, path, note))
                )
            for probe in (Probe(file.inputs()), *entries.probes):
                args, kwargs = as_call(file.keywords, probe.inputs)
                with probe.applied():
                    model.forward(*args, **kwargs)
    except Exception as error:  # the model has just run, so the failure is Dynamo's
        return [], [f"Dynamo could not trace the model, so all of it is left to PyTorch: {first_line(error)}"]
    if not recorder.recordings and not recorder.refusals:
        return [], ["Dynamo found no graph in the model, so all of it is left to PyTorch."]
    graphs, refusals = [], dict(recorder.refusals)
    for key, recording in recorder.recordings.items():
        try:
            if recording.calls:
                with recording.symbols.left_open():
                    graphs.append(_capture_graph(key, recording, recorder.weight_names))
        except Exception as error:
            refusals[key] = first_line(error)
    return graphs, [f"Graph {key} is left to PyTorch: {why}" for key, why in refusals.items()]


def _steady_weights(file: ModelFile, model: torch.nn.Module) -> dict[int, str]:
    """The paths, by id, of the parameters and buffers that a call neither writes nor replaces."""

    def state() -> dict[str, tuple[torch.Tensor, int]]:
        named = itertools.chain(model.named_parameters(), model.named_buffers())
        return {name: (tensor, 0 if tensor.is_inference() else tensor._version) for name, tensor in named}

    before = state()
    file.run(model, file.inputs())
    return {
        id(tensor): name
        for name, (tensor, version) in state().items()
        if name in before and before[name][0] is tensor and before[name][1] == version
    }


def _capture_graph(key: str, recording: Recording, weight_names: Mapping[int, str]) -> CapturedGraph:
    graph = inline_constants(recording.aten_graph)
    inline_sizes(graph)
    if recording.for_gpu:
        even_out(graph)
    simplify(graph)
    if recording.for_gpu:
        write_in_place(graph)
    require_own_storage(graph)
    placeholders = recording.dynamo_graph.graph.find_nodes(op="placeholder")
    hints = [
        "size"
        if isinstance(tensor, int)
        else weight_names.get(id(tensor)) or re.sub(_DYNAMO_NOISE, "", node.name)
        for node, tensor in zip(placeholders, recording.calls[0], strict=True)
    ]

    def replayed(variant: fx.Graph) -> CapturedGraph:
        captured = _describe(key, variant, recording, hints)
        try:
            _replay_and_compare(captured, recording.dynamo_graph)
        except _OtherLayoutError as error:
            if not (mended := returning_like(variant, error.real)):
                raise
            captured = _describe(key, mended, recording, hints)
            _replay_and_compare(captured, recording.dynamo_graph)
        return captured

    def checked(variant: fx.Graph) -> CapturedGraph:
        if copying := copying_for_group_norms(variant):
            with contextlib.suppress(RuntimeError):
                return replayed(variant)
        return replayed(copying or variant)

    # Some operators refuse another layout; such a graph keeps its own.
    with contextlib.suppress(RuntimeError, ValueError, UnfaithfulError):
        if rearranged := channels_last(graph, recording.for_gpu):
            return checked(rearranged)
    return checked(graph)


def _describe(key: str, graph: fx.Graph, recording: Recording, hints: Sequence[str]) -> CapturedGraph:
    recording.symbols.settle(graph)
    namer = Namer()
    arguments = graph.find_nodes(op="placeholder")
    written, returned = written_arguments(graph), returned_memory(graph)
    names = {node: namer.fresh(hint) for node, hint in zip(arguments, hints, strict=True)}
    kinds: dict[fx.Node, Kind] = {
        node: "input" if position in recording.input_positions or node in written else "weight"
        for position, node in enumerate(arguments)
    }
    gpus = {device for node in graph.nodes for device in devices(node) if device.type != "cpu"}
    if len(gpus) > 1:
        raise UnfaithfulError("it uses more than one GPU")
    astray = {node for node in graph.nodes if gpus and devices(node) - gpus and node.op != "output"}
    statements = []
    for node in graph.nodes:
        if node.op == "call_function":
            names[node] = namer.fresh(label(node))
            kinds[node] = kind = _kind(node, kinds, returned, node in astray)
            reads = tuple(names[source] for source in (*node.all_input_nodes, *sizes_named(node)))
            statements.append(
                Statement(name=names[node], expression=expression(node, names), reads=reads, kind=kind)
            )
    record = Graph(
        fingerprint=key,
        calls=len(recording.calls),
        arguments=tuple(names[node] for node in arguments),
        weights=tuple(names[node] for node in arguments if kinds[node] == "weight"),
        written=tuple(names[node] for node in arguments if node in written),
        statements=tuple(statements),
        outputs=tuple(None if result is None else names[result] for result in results(graph)),
        replayable=bool(gpus)
        and not graph.find_nodes(op="call_function", target=int)
        and all(kinds[base(node)] == "constant" for node in astray),
        conditions=recording.symbols.conditions(graph, names),
    )
    ending = python_after(recording.dynamo_graph)
    return CapturedGraph(record, names, kinds, recording.calls, recording.for_gpu, ending)


def _kind(
    node: fx.Node, kinds: Mapping[fx.Node, Kind], returned: set[fx.Node], leaves_gpu: bool
) -> Literal["constant", "view", "compute", "effect"]:
    if is_effect(node):
        return "effect"
    if is_view(node):
        return "view"
    # The caller may write to a result, so it is computed anew on each call.
    anew = node in returned or any(is_getitem(user) and user in returned for user in node.users)
    anew = anew or bool(sizes_read(node))
    if not anew and all(kinds[base(source)] in ("weight", "constant") for source in node.all_input_nodes):
        return "constant"
    is_part_of_effect = is_getitem(node) and kinds[node.all_input_nodes[0]] == "effect"
    return "effect" if leaves_gpu or is_part_of_effect else "compute"


def _replay_and_compare(captured: CapturedGraph, dynamo_graph: fx.GraphModule) -> None:
    """Fills in `captured.specs`. It looks for gross faults: rounding is judged on the whole model."""

    def note_spec(name: str, result: object, _: float) -> None:
        if isinstance(result, torch.Tensor):
            captured.specs[name] = spec_of(result)

    expected_arguments, actual_arguments = captured.arguments(), captured.arguments()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.no_grad(), torch.random.fork_rng(devices=gpus):
        expected = [*dynamo_graph(*expected_arguments), *expected_arguments]
    actual = [*Replay(captured.record)(actual_arguments, note_spec), *actual_arguments]
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not theirs and not _resembles(ours, theirs):
            raise UnfaithfulError("its ATen form gives other results")
        if isinstance(ours, torch.Tensor) and not same_layout(ours, theirs):
            raise _OtherLayoutError(expected[: len(captured.record.outputs)])


def _resembles(ours: object, theirs: object) -> bool:
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return isinstance(ours, int) and isinstance(theirs, int) and ours == theirs
    if (ours.shape, ours.dtype, ours.device) != (theirs.shape, theirs.dtype, theirs.device):
        return False
    if not (theirs.is_floating_point() or theirs.is_complex()) or not theirs.numel():
        return torch.equal(ours, theirs)
    tolerance = torch.finfo(theirs.dtype).eps ** 0.5 * theirs.abs().nan_to_num(0, 0, 0).max().item()
    return torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)
