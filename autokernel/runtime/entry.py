"""How a call of an entry module reaches Dynamo. Capture and the patch both come this way."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from .dynamo import DynamoBackend, Traced
from .fingerprint import call_signature
from .shortcut import Snapshots
from .varying import Axes, Groups, find_varying, tensors_by_path, tokens_in_rows


class EntryCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    signature: str  # the same whether an input comes by position or by keyword
    groups: Groups

    def through(self, traced: Traced, forward: Callable[..., Any], snapshots: Snapshots) -> Any:
        return traced(forward, self.groups, self.args, self.kwargs, snapshots)


def read_call(
    path: str, parameters: inspect.Signature, axes: Axes, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> EntryCall:
    """`path` is the module's place in the model."""
    varying = find_varying(axes, tensors_by_path(parameters, args, kwargs)) if axes else None
    spelled = args, kwargs
    if kwargs:
        with contextlib.suppress(TypeError):  # forward will refuse these, or a decorator takes them
            bound = parameters.bind(*args, **kwargs)
            spelled = bound.args, bound.kwargs
    signature = path + call_signature(*spelled, varying.names if varying else None)
    if varying and varying.disagreement:
        signature += f" with axes named {varying.disagreement} that differ in size"
    return EntryCall(args, kwargs, signature, varying.groups if varying else ())


def trace(
    module: torch.nn.Module,
    backend: DynamoBackend,
    axes: Axes | None = None,
    path: str = "",
    note: Callable[[str], object] = lambda signature: None,
) -> Callable[..., Any]:
    """`module.forward` under Dynamo, with no gate. `note` gets the signature of each call."""
    forward, parameters = module.forward, inspect.signature(module.forward)
    entries: dict[Hashable, Traced] = {}
    snapshots: Snapshots = {}

    @functools.wraps(forward)  # `generate()` reads the signature
    def traced(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a module that calls itself, as the gate lets it
            return forward(*args, **kwargs)
        with tokens_in_rows(args, kwargs) if axes else contextlib.nullcontext((args, kwargs)) as arguments:
            call = read_call(path, parameters, axes or {}, *arguments)
            note(call.signature)
            if call.signature not in entries:
                entries[call.signature] = Traced(backend)
            return call.through(entries[call.signature], forward, snapshots)

    return traced
