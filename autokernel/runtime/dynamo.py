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
    # Dynamo keeps its cache, and counts recompiles, per code object: each entry gets its own.
    entry = types.FunctionType(_enter.__code__.replace(), globals())
    return torch.compile(entry, backend=backend, dynamic=False)


def _enter(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def allow_a_read_only_disk() -> None:
    """Importing Dynamo takes a temporary folder and a cache folder, though tracing writes to neither."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # no folder can be written to
        tempfile.tempdir = str(Path(__file__).parent)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", tempfile.tempdir)
