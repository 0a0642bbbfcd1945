"""A node's copy of the driver's files: each lies at its own path, under one root. Imports no Ray."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel


def write_whole(path: Path, parts: Iterable[Any]) -> None:
    """Another process sees all of the file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        file.writelines(parts)
    os.replace(file.name, path)


class Mirror:
    def __init__(self, root: Path) -> None:
        self.root = root

    def place(self, path: Path) -> Path:
        return self.root / path.relative_to(path.anchor) if path.is_absolute() else path

    def inward(self, value: Any) -> Any:
        """`value` with each of the driver's paths leading to its copy."""
        return _changed(value, lambda leaf: self.place(leaf) if isinstance(leaf, Path) else leaf)

    def outward(self, value: Any) -> Any:
        """`value` as the driver would have made it, in its paths and in its text."""

        def change(leaf: Any) -> Any:
            if isinstance(leaf, Path) and leaf.is_relative_to(self.root):
                return "/" / leaf.relative_to(self.root)
            return leaf.replace(str(self.root), "") if type(leaf) is str else leaf

        return _changed(value, change)


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(update=_changed(dict(value), change))
    if isinstance(value, dict):
        return {key: _changed(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_changed(item, change) for item in value)
    return change(value)
