"""Starts Dynamo for a patch."""

import os
import tempfile
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from .shortcut import Shortcut, Snapshots, dynamo_is_idle, latest_shortcut
from .varying import Groups, marked

GraphFunction = Callable[..., Any]
DynamoBackend = Callable[[torch.fx.GraphModule, list[Any]], GraphFunction]

one_trace_at_a_time = threading.RLock()
_TRACING = {
    "record_runtime_overhead": False,  # marks for the profiler would stay in the bytecode
    # With these, torch 2.11 misses a submodule's new class, and a weight that is laid out anew.
    "use_recursive_dict_tags_for_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
}


class Traced:
    """Calls a `forward` under Dynamo. Its shapes are static, but for the axes in `groups`."""

    def __init__(self, backend: DynamoBackend) -> None:
        self._backend = backend
        self._whole_graphs: list[GraphFunction] = []
        self._shortcut: Shortcut | None = None
        # Dynamo keeps its cache, and counts recompiles, per code object: each entry gets its own.
        self._entry = types.FunctionType(_enter.__code__.replace(), globals())
        self._compiled = torch.compile(self._entry, backend=self._compile_graph, dynamic=False)
        self._is_new = True

    def __call__(
        self,
        forward: Callable[..., Any],
        groups: Groups,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        snapshots: Snapshots,
    ) -> Any:
        shortcut = self._shortcut
        arguments = {"forward": forward, "groups": groups, "args": args, "kwargs": kwargs}
        if shortcut and dynamo_is_idle() and shortcut.holds(arguments, snapshots):
            return shortcut.run(forward, groups, *args, **kwargs)
        with _tracing() if self._is_new or shortcut else nullcontext(), marked(groups):
            result = self._compiled(forward, groups, *args, **kwargs)
        self._is_new = False
        with suppress(AttributeError):  # a torch that hides these is only slower
            if dynamo_is_idle():
                self._shortcut = latest_shortcut(self._entry, self._whole_graphs, list(snapshots))
        return result

    def _compile_graph(self, graph_module: torch.fx.GraphModule, example_inputs: list[Any]) -> GraphFunction:
        function = self._backend(graph_module, example_inputs)
        if not getattr(getattr(graph_module, "compile_subgraph_reason", None), "graph_break", True):
            self._whole_graphs.append(function)
        return function


@contextmanager
def _tracing() -> Iterator[None]:
    with (
        one_trace_at_a_time,
        torch._dynamo.config.patch(_TRACING),
    ):  # torch 2.11 has one config for all threads
        yield


def _enter(forward: Callable[..., Any], groups: Groups, /, *args: Any, **kwargs: Any) -> Any:
    # Left alone, Dynamo gives each layer's keys and values a length of their own.
    for (first, first_axis), *others in groups:
        for tensor, axis in others:
            torch._check(tensor.shape[axis] == first.shape[first_axis])
    return forward(*args, **kwargs)


def allow_a_read_only_disk() -> None:
    """Importing Dynamo takes a temporary folder and a cache folder, though tracing writes to neither."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # no folder can be written to
        tempfile.tempdir = str(Path(__file__).parent)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", tempfile.tempdir)
