"""Runs a graph's statements in order on real tensors."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autokernel.core.graph import Graph

Observer = Callable[[str, Any, float], object]  # a name, its value and the seconds that it took
Wrapper = Callable[[str], contextlib.AbstractContextManager[object]]  # entered around the named statement


class Replay:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        last_reader = {
            name: statement.name
            for statement in graph.statements
            for name in (statement.name, *statement.reads)
        }
        # Values are freed as early as in the model, so that the allocator and the caches behave alike.
        self._freed: dict[str, list[str]] = {statement.name: [] for statement in graph.statements}
        for name, reader in last_reader.items():
            if name not in graph.outputs:
                self._freed[reader].append(name)
        self._code = {
            statement.name: compile(statement.expression, "<statement>", "eval")
            for statement in graph.statements
        }

    @torch.no_grad()
    def __call__(
        self, arguments: Sequence[torch.Tensor], observe: Observer, around: Wrapper = contextlib.nullcontext
    ) -> list[torch.Tensor | None]:
        values: dict[str, Any] = {"torch": torch, "aten": torch.ops.aten}
        for name, argument in zip(self._graph.arguments, arguments, strict=True):
            values[name] = argument
            observe(name, argument, 0.0)
        for name, code in self._code.items():
            with around(name):
                start = time.perf_counter()
                values[name] = eval(code, values)
                seconds = time.perf_counter() - start
            observe(name, values[name], seconds)
            for freed in self._freed[name]:
                del values[freed]
        return [None if name is None else values[name] for name in self._graph.outputs]
