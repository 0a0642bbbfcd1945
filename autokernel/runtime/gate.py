"""Puts an entry module under Dynamo."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

GraphFunction = Callable[..., Any]
DynamoBackend = Callable[[torch.fx.GraphModule, list[Any]], GraphFunction]


def trace(model: torch.nn.Module, backend: DynamoBackend) -> Callable[..., Any]:
    """`model.forward` under Dynamo, with static shapes. Capture and the patch see the same graphs."""
    return functools.partial(compile_entry(backend), model.forward)


def compile_entry(backend: DynamoBackend) -> Callable[..., Any]:
    # Dynamo keeps its cache, and counts recompiles, per code object: each entry gets its own.
    entry = types.FunctionType(_enter.__code__.replace(), globals())
    return torch.compile(entry, backend=backend, dynamic=False)


def _enter(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
