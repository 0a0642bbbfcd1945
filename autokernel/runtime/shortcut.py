"""Repeats a traced call by its guards and its bytecode alone. Dynamo's wrappers outlast a small model."""

import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch


class Shortcut(NamedTuple):
    guards: Any  # Dynamo's own, for this trace
    check: Callable[[dict[str, Any]], bool]
    run: Callable[..., Any]

    def holds(self, arguments: dict[str, Any]) -> bool:
        # Dynamo drops an entry when an object dies whose id is in its guards, and on a reset.
        return self.guards.cache_entry is not None and self.check(arguments)


def dynamo_is_idle() -> bool:
    """Otherwise it would trace the runtime's own frames, or has been told to leave the call alone."""
    return (
        torch._C._dynamo.eval_frame.get_eval_frame_callback() is None
        and torch._dynamo.eval_frame._stance.stance == "default"
    )


def latest_shortcut(function: types.FunctionType, whole_graphs: Collection[object]) -> Shortcut | None:
    """For the trace of `function` that Dynamo used last, if that is one of `whole_graphs` with no break."""
    names = function.__globals__
    for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(function)[:1]:
        for name in (name for name in entry.code.co_names if name.startswith("__compiled_fn")):
            graph, guards = getattr(names.get(name), "_torchdynamo_orig_callable", None), entry.guard_manager
            if graph in whole_graphs and guards.cache_entry is not None:
                return Shortcut(
                    guards, guards.root.check, types.FunctionType(entry.code, names | {name: graph})
                )
    return None
