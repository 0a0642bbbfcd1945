"""Loads a model file as its author would: as a real module, with its siblings importable."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import random
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from autokernel.capture.placement import placed_inputs, placed_model, resolve
from autokernel.core.errors import SetupError
from autokernel.core.profile import Placement
from autokernel.core.record import digest
from autokernel.runtime.entry import read_call
from autokernel.runtime.gate import gates_in, uninstall

_PATCH_CALL = b"Model = _runpy.run_path(str(_loader)"  # as patch/templates/edit.py.j2 writes it


@contextlib.contextmanager
def user_code(path: Path, doing: str) -> Iterator[None]:
    """Keeps the user's prints off stdout, and turns their exceptions into a SetupError."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SetupError:
        raise
    except SyntaxError as error:
        raise SetupError(f"{error.filename or path}:{error.lineno}: syntax error: {error.msg}") from error
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{path} needs the package {error.name!r}, which is missing. Install it for {sys.executable}."
        ) from error
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f"{path}:{lines[-1]}" if lines else path
        raise SetupError(f"{place}: {doing} failed: {type(error).__name__}: {str(error)[:600]}") from error


def import_file(path: Path, *, keep_patch: bool = False) -> ModuleType:
    # Dynamo cannot trace a module that is missing from sys.modules.
    name = f"autokernel_file_{digest(str(path))}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    source = path.read_bytes()
    if not keep_patch:  # every line keeps its number
        source = source.replace(_PATCH_CALL, b"False and _runpy.run_path(str(_loader)")
    # Compiled from the source each time: a cached .pyc can be stale, and would litter the user's folder.
    exec(loader.source_to_code(source, str(path)), module.__dict__)
    return module


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def as_call(keywords: Sequence[str], inputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword arguments that a file's list of inputs stands for."""
    return ((), dict(zip(keywords, inputs, strict=True))) if keywords else (tuple(inputs), {})


class ModelFile:
    """A file that defines `Model`, `get_inputs()` and perhaps `get_init_inputs()` and `DYNAMIC_DIMS`.

    With a `placement`, the model and its inputs are moved and cast. Without, they are as the file makes them.
    A patched file gives the original model, unless `keep_patch` is set.
    """

    def __init__(self, path: Path, placement: Placement | None = None, *, keep_patch: bool = False) -> None:
        self._keep_patch = keep_patch
        self.path = path.resolve()
        self.placement = resolve(placement) if placement else None
        if not self.path.is_file():
            raise SetupError(f"{path} is not a file. Give the path of a Python file that defines Model.")
        if str(self.path.parent) not in sys.path:
            sys.path.insert(0, str(self.path.parent))
        seed_everything(0)
        with user_code(self.path, "importing the file"):
            self.module = import_file(self.path, keep_patch=keep_patch)
        for name, meaning in (
            ("Model", "a torch.nn.Module"),
            ("get_inputs", "a function that lists its inputs"),
        ):
            if not callable(getattr(self.module, name, None)):
                raise SetupError(f"{path} does not define {name}. Add {name}, {meaning}.")

    @property
    def dynamic_dims(self) -> dict[int, dict[int, str]]:
        return getattr(self.module, "DYNAMIC_DIMS", {})

    def init_inputs(self) -> list[Any]:
        seed_everything(0)
        with user_code(self.path, "get_init_inputs()"):
            return list(getattr(self.module, "get_init_inputs", list)())

    def build(self) -> torch.nn.Module:
        """The model in evaluation mode. Random weights are the same in every process."""
        arguments = self.init_inputs()
        with user_code(self.path, "building Model"):
            model = self.module.Model(*arguments)
        if not isinstance(model, torch.nn.Module):
            raise SetupError(f"{self.path}: Model gives a {type(model).__name__}, not a torch.nn.Module.")
        if not self._keep_patch:
            for path in gates_in(model):  # the file may import a patched class, or call a folder's apply()
                uninstall(model.get_submodule(path))
        model.eval()
        return self.place(model)

    def place(self, model: torch.nn.Module) -> torch.nn.Module:
        if self.placement is None:
            return model
        if keywords := self.keywords:  # so that every contender is called with a list, and gets keywords
            model.register_forward_pre_hook(
                lambda _, inputs, __: as_call(keywords, inputs), with_kwargs=True, prepend=True
            )
        with user_code(self.path, f"moving the model to {self.placement.device}"):
            return placed_model(model, self.placement)

    @functools.cached_property
    def keywords(self) -> tuple[str, ...]:
        """The names of the inputs, if `get_inputs()` gives a mapping."""
        drawn = self._draw(0)
        return tuple(drawn) if isinstance(drawn, Mapping) else ()

    def signature(self, model: torch.nn.Module) -> str:
        """Of a call on the first inputs, as the patch's gate will spell it."""
        args, kwargs = as_call(self.keywords, self.inputs())
        # Only keywords need the parameters, and a traced TorchScript module cannot name its own.
        parameters = inspect.signature(model.forward) if kwargs else inspect.Signature()
        return read_call("", parameters, {}, args, kwargs).signature

    def _draw(self, seed: int) -> Any:
        seed_everything(seed)
        with user_code(self.path, "get_inputs()"):
            return self.module.get_inputs()

    def inputs(self, seed: int = 0) -> list[Any]:
        """Keyword inputs are listed too, in order. Only a model that was placed gets them by name."""
        inputs = self._draw(seed)
        if isinstance(inputs, Mapping) and self.placement:
            if set(inputs) != set(self.keywords):
                raise SetupError(f"{self.path}: get_inputs() must name the same inputs each time.")
            inputs = [inputs[name] for name in self.keywords]
        if not isinstance(inputs, list | tuple):
            raise SetupError(
                f"{self.path}: get_inputs() returns a {type(inputs).__name__}. "
                "Return a list of forward's arguments."
            )
        if self.placement is None:
            return list(inputs)
        with user_code(self.path, f"moving the inputs to {self.placement.device}"):
            return placed_inputs(list(inputs), self.placement)

    def run(self, model: torch.nn.Module, inputs: list[Any]) -> Any:
        with user_code(self.path, "calling the model on the inputs from get_inputs()"), torch.no_grad():
            return model(*inputs)
