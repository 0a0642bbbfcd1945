"""Runs kernels in place of one function, or of the whole `forward`. Nothing is traced."""

import functools
import importlib
import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves

from . import gate, watch
from .chip import wrong_gpu
from .entry import EntryCall
from .fingerprint import call_signature
from .interception import Interception, definition, find_function, interception_of, is_plain, is_users
from .kernel_set import KernelSet
from .miss import Miss, failed_build
from .native import load_team


def model_definition(model: torch.nn.Module) -> str:
    """A hash of the methods of the model's own classes."""
    classes = dict.fromkeys(kind for each in model.modules() for kind in type(each).__mro__ if is_users(kind))
    members = [value for kind in classes for name, value in vars(kind).items() if name != "__init__"]
    return definition(*(inspect.unwrap(each) for each in members if isinstance(each, FunctionType)))


def model_settings(model: torch.nn.Module) -> str:
    """Its layers, their plain attributes and their weights' layouts."""
    layers = [
        (type(each).__name__ if each is not model else "", *sorted(filter(_is_setting, vars(each).items())))
        for each in model.modules()
    ]
    # An adapter may take over a layer's forward, and show in nothing else.
    layers += [(name,) for name, each in model.named_modules() if name and "forward" in vars(each)]
    return f"{layers} {call_signature((), model.state_dict())}"


def _is_setting(attribute: tuple[str, object]) -> bool:
    return not attribute[0].startswith("_") and is_plain(attribute[1])


class Substitutes(KernelSet):
    """A patch's subclass says what was verified."""

    function: ClassVar[tuple[str, str] | None]  # its module and its name. None: the whole `forward`
    definition: ClassVar[str]
    # The kernels' modules, by the function's arguments or the model's settings. Empty: left to PyTorch.
    modules: ClassVar[Mapping[str, str]]
    init_inputs: ClassVar[Sequence[Any]]

    def build(self, signature: str, tensors: Sequence[torch.Tensor]) -> torch.nn.Module | Miss:
        if signature not in self.modules:
            return Miss("inputs", f"no kernel was verified for {signature[:300]}")
        if miss := self._target and wrong_gpu(self._target, tensors):
            return miss
        try:
            load_team()
            module = importlib.import_module(f"{self.package}.kernels.{self.modules[signature]}")
            with torch.random.fork_rng(devices=[]):
                return module.ModelNew(*self.init_inputs).to(tensors[0].device).eval()
        except Exception as error:
            return failed_build(error)


class SubstitutingGate(gate.Gate):
    kernels: Substitutes

    def _run_traced(self, call: EntryCall) -> Any:
        record, args, kwargs = self.kernels.record, call.args, call.kwargs
        record.graphs = 1
        if not self._is_unchanged:
            record.miss = Miss("graph", "the code that the kernels replace has changed")
        elif self._interception:
            with self._interception.by(self._replace_call):
                result = self.original(*args, **kwargs)
            if not record.ran_kernels:
                record.miss = record.miss or Miss(
                    "graph", "the function that the kernels replace was not called"
                )
            return result
        elif kernel := self._usable(self._for_weights(tree_leaves((args, kwargs)))):
            bound = self._parameters.bind(*args, **kwargs)
            return kernel(*bound.args, **bound.kwargs)
        return self.original(*args, **kwargs)

    @functools.cached_property
    def _function(self) -> Any:
        return self.kernels.function and find_function(self.model, *self.kernels.function)

    @functools.cached_property
    def _is_unchanged(self) -> bool:
        try:
            if self.kernels.function is None:
                return model_definition(self.model) == self.kernels.definition
            function = self._function
            return function is not None and definition(function) == self.kernels.definition
        except OSError:  # its source is not at hand
            return False

    @functools.cached_property
    def _interception(self) -> Interception | None:
        return self._function and interception_of(self._function)

    @functools.cached_property
    def _built(self) -> dict[Any, torch.nn.Module | Miss]:
        return {}

    def _replace_call(self, arguments: dict[str, Any]) -> Any:
        signature = call_signature((), arguments)
        tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
        assert self._interception is not None
        if signature in self.kernels.modules and not self.kernels.modules[signature]:
            return self._interception.original(arguments)
        if signature not in self._built:
            self._built[signature] = self.kernels.build(signature, tensors)
        found = self._built[signature]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            found = Miss("gradients", "an argument requires gradients")
        elif torch._C._is_any_autocast_enabled():
            found = Miss("autocast", "autocast is on")
        kernel = self._usable(found)
        return kernel(*tensors) if kernel else self._interception.original(arguments)

    def _for_weights(self, inputs: Sequence[Any]) -> torch.nn.Module | Miss:
        """Built anew when a weight changes, since a kernel may keep what it made of the old one."""
        state, settings = self.model.state_dict(), model_settings(self.model)
        key = (
            settings,
            watch.epoch(),
            *((w.data_ptr(), w.is_inference() or w._version) for w in state.values()),
        )
        if (kernel := self._built.get(key)) is None:
            tensors = [value for value in (*inputs, *state.values()) if isinstance(value, torch.Tensor)]
            kernel = self.kernels.build(settings, tensors)
            if not isinstance(kernel, Miss):
                kernel.load_state_dict(state, assign=True)
            self._built = {key: kernel}
        return kernel

    def _usable(self, found: torch.nn.Module | Miss) -> torch.nn.Module | None:
        record = self.kernels.record
        if isinstance(found, Miss):
            record.miss = record.miss or found
            return None
        record.ran_kernels = True
        return found
