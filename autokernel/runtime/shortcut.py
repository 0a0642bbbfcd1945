"""Repeats a traced call by its guards and its bytecode alone. Dynamo's wrappers outlast a small model."""

import types
from collections.abc import Callable, Collection
from typing import Any

import torch

from .steady import Arguments, Snapshot, SteadyGuards

Snapshots = dict["Shortcut", Snapshot]  # of one model


class Shortcut:
    def __init__(self, guards: Any, run: Callable[..., Any]) -> None:
        self.guards, self.run = guards, run
        self._steady: SteadyGuards | None = None

    def holds(self, arguments: Arguments, snapshots: Snapshots) -> bool:
        # Dynamo drops an entry when an object dies whose id is in its guards, and on a reset.
        if self.guards.cache_entry is None:
            return False
        if (snapshot := snapshots.get(self)) and snapshot.unchanged():
            return snapshot.check_rest(arguments)
        try:
            self._steady = self._steady or SteadyGuards(self.guards.root)
            snapshot = self._steady.snapshot(arguments)
        except Exception:  # the model has lost a part, or this torch hides the tree of guards
            return self.guards.root.check(arguments)
        if holds := self.guards.root.check(arguments):
            snapshots[self] = snapshot
        return holds


def dynamo_is_idle() -> bool:
    """Otherwise it would trace the runtime's own frames, or has been told to leave the call alone."""
    return (
        torch._C._dynamo.eval_frame.get_eval_frame_callback() is None
        and torch._dynamo.eval_frame._stance.stance == "default"
    )


def latest_shortcut(
    function: types.FunctionType, whole_graphs: Collection[object], known: Collection[Shortcut]
) -> Shortcut | None:
    """For the trace of `function` that Dynamo used last, if that is one of `whole_graphs` with no break."""
    names = function.__globals__
    for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(function)[:1]:
        for name in (name for name in entry.code.co_names if name.startswith("__compiled_fn")):
            graph, guards = getattr(names.get(name), "_torchdynamo_orig_callable", None), entry.guard_manager
            if graph in whole_graphs and guards.cache_entry is not None:
                same = next((each for each in known if each.guards is guards), None)
                return same or Shortcut(guards, types.FunctionType(entry.code, names | {name: graph}))
    return None
