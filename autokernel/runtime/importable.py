"""Dynamo finds a function's globals by importing their module. That fails for a file loaded by path."""

import inspect
import sys
from typing import Any

import torch


class _LooseModule:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def make_importable(model: torch.nn.Module) -> None:
    """Gives each file of the model that `import` would not find a name under which it does."""
    for forward in {inspect.getattr_static(type(module), "forward") for module in model.modules()}:
        namespace = getattr(inspect.unwrap(forward), "__globals__", {})
        name = namespace.get("__name__")
        if name and (
            name.startswith("<") or getattr(sys.modules.get(name), "__dict__", None) is not namespace
        ):
            alias = namespace["__name__"] = f"loaded_by_path_{id(namespace):x}"
            sys.modules[alias] = _LooseModule(namespace)  # type: ignore[assignment]
