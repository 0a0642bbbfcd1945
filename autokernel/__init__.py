"""Optimizes a PyTorch model's kernels and hands back a verified patch. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING

from autokernel.core.errors import SetupError

__all__ = ["Result", "SetupError", "check", "optimize"]

if TYPE_CHECKING:
    from autokernel.pipeline.api import Result, check, optimize
else:

    def __getattr__(name: str) -> object:
        """The API imports torch, which most commands do without."""
        if name not in __all__:
            raise AttributeError(f"module 'autokernel' has no attribute {name!r}")
        return getattr(importlib.import_module("autokernel.pipeline.api"), name)
