"""Notices forward hooks on submodules, which Dynamo ignores once it has traced a model without them."""

import torch
from torch.utils.hooks import RemovableHandle

Hooks = list[tuple[int, int]]  # a submodule's place in the model, and the hook's id


class HookWatch:
    """The entry module's own hooks do not count: they run outside its `forward`, as they always did."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._walk()

    def hooks(self) -> Hooks:
        # A walk costs a small model a tenth of its time, so it waits for a new handle or a changed table.
        next_handle, tables, copies, hooks = self._seen
        if RemovableHandle.next_id == next_handle and tables == copies:
            return hooks
        return self._walk()

    def _walk(self) -> Hooks:
        next_handle = RemovableHandle.next_id
        modules = list(self._model.modules())
        hook_tables = [
            (place, table)
            for place, module in enumerate(modules[1:])
            for table in (module._forward_pre_hooks, module._forward_hooks)
            if table
        ]
        tables = [module._modules for module in modules if module._modules] + [
            table for _, table in hook_tables
        ]
        hooks = [(place, hook) for place, table in hook_tables for hook in table]
        self._seen = next_handle, tables, [dict(table) for table in tables], hooks
        return hooks
