"""A model that exists only in the caller's memory, as a file that workers can load."""

import copy
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autokernel.core.errors import SetupError
from autokernel.harness.fresh_inputs import Feed
from autokernel.runtime.importable import make_importable

Inputs = list[Any] | dict[str, Any]

_FILE = """\
# {name} and its inputs, as they were given to autokernel's Python API.
from autokernel.pipeline.live import Saved

saved = Saved(__file__, {module_path!r})
{name}, get_inputs = saved.build, saved.draw_inputs
"""


def as_inputs(example_inputs: Any) -> Inputs:
    """A tuple or a list holds positional arguments, a mapping keywords, and all else is the one argument."""
    if isinstance(example_inputs, Mapping):
        return dict(example_inputs)
    return list(example_inputs) if type(example_inputs) in (tuple, list) else [example_inputs]


def save(model: Callable[..., Any], inputs: Inputs, path: Path, name: str = "Model") -> Path:
    """Writes the Python file `path`, which defines `name`, and a pickle beside it.

    Its folder will be on the module path, so it must not be called like a module of the user's.
    """
    import cloudpickle  # unlike pickle, it stores the code of classes that have no file

    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    with path.with_suffix(".pickle").open("wb") as file:
        try:
            torch.save((module, inputs), file, pickle_module=cloudpickle)
        except Exception as error:
            raise SetupError(
                f"{name} is checked in other processes, but it or its inputs cannot be pickled: {error}. "
                "Move that object into a module that can be imported, or give a file."
            ) from error
    module_path = [os.path.abspath(entry) for entry in sys.path]
    path.write_text(_FILE.format(name=name, module_path=module_path), encoding="utf-8")
    return path


class Saved:
    def __init__(self, file: str, module_path: list[str]) -> None:
        sys.path[:0] = [entry for entry in module_path if entry not in sys.path]
        self._pickle = Path(file).with_suffix(".pickle")
        self._example: Inputs | None = None

    def build(self, *_init_inputs: object) -> torch.nn.Module:
        model, self._example = torch.load(self._pickle, weights_only=False)
        make_importable(model)
        return model

    def draw_inputs(self) -> Inputs:
        """The example itself for seed 0. Others give new values, or a stale result would pass the check."""
        if self._example is None:
            self.build()
        assert self._example is not None
        fresh = {}
        if torch.initial_seed() != 0:
            tensors = filter(_can_vary, tree_leaves(self._example))
            fresh = {id(tensor): Feed([tensor], tensor.device).fresh()[0] for tensor in tensors}
        return copy.deepcopy(self._example, fresh)


def _can_vary(value: object) -> bool:
    if type(value) is not torch.Tensor or value.is_nested or value.is_quantized or value.is_complex():
        return False
    return value.layout == torch.strided and value.numel() > 0


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)
