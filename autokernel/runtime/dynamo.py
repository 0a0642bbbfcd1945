"""Starts Dynamo for a patch."""

import os
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

GraphFunction = Callable[..., Any]
DynamoBackend = Callable[[torch.fx.GraphModule, list[Any]], GraphFunction]


def compile_entry(backend: DynamoBackend) -> Callable[..., Any]:
    """A function of `(forward, *args, **kwargs)` that calls `forward` under Dynamo, with static shapes."""
    return _compile_a_copy(_enter, backend)


def compile_varying_entry(backend: DynamoBackend) -> Callable[..., Any]:
    """The same with `groups` after `forward`: lists of (tensor, axis) that are marked, and of one size."""
    return _compile_a_copy(_enter_varying, backend)


def _compile_a_copy(function: Callable[..., Any], backend: DynamoBackend) -> Callable[..., Any]:
    # Dynamo keeps its cache, and counts recompiles, per code object: each entry gets its own.
    entry = types.FunctionType(function.__code__.replace(), globals())
    return torch.compile(entry, backend=backend, dynamic=False)


def _enter_varying(forward: Callable[..., Any], groups: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    # Left alone, Dynamo gives each layer's keys and values a length of their own.
    for (first, first_axis), *others in groups:
        for tensor, axis in others:
            torch._check(tensor.shape[axis] == first.shape[first_axis])
    return forward(*args, **kwargs)


def _enter(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def allow_a_read_only_disk() -> None:
    """Importing Dynamo takes a temporary folder and a cache folder, though tracing writes to neither."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # no folder can be written to
        tempfile.tempdir = str(Path(__file__).parent)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", tempfile.tempdir)
