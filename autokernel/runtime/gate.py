"""Stands in for an entry module's `forward`, and lets only verified calls through to Dynamo."""

import contextlib
import copy
import functools
import inspect
import itertools
import os
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn.modules import module as global_hooks
from torch.utils._pytree import tree_leaves

from .dynamo import Traced, one_trace_at_a_time
from .entry import EntryCall, read_call
from .hooks import Hooks, HookWatch
from .importable import make_importable
from .kernel_set import KernelSet
from .miss import Miss, MissWarning
from .pickling import reduce_gate
from .shortcut import Snapshots
from .varying import tokens_in_rows


def install(model: torch.nn.Module, kernels: KernelSet, kind: "type[Gate]") -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"apply() needs a torch.nn.Module, not a {type(model).__name__}")
    for path, module in _entry_modules(model, kernels).items():
        if getattr(module.forward, "kernels", None) is not kernels:
            uninstall(module)
            module.forward = kind(kernels, module.forward, module, HookWatch(module).hooks(), path)


def _entry_modules(model: torch.nn.Module, kernels: KernelSet) -> dict[str, torch.nn.Module]:
    """A server may hold just the network that the model file wraps, and apply the patch to that."""
    outermost = min(kernels.entry_modules, key=len)
    for skipped in ("", outermost):
        with contextlib.suppress(AttributeError):
            return {
                path: model.get_submodule(path.removeprefix(skipped).lstrip("."))
                for path in kernels.entry_modules
            }
    raise TypeError(f"apply() needs a model with the submodules {', '.join(kernels.entry_modules)}")


def gates_in(model: torch.nn.Module) -> dict[str, Any]:
    """Any patch's gates, by their modules' paths. Each patch has a Gate class of its own."""
    forwards = {path: vars(module).get("forward") for path, module in model.named_modules()}
    return {path: forward for path, forward in forwards.items() if hasattr(forward, "kernels")}


def uninstall(model: torch.nn.Module) -> None:
    """Takes any patch's gate off this one module."""
    while hasattr(vars(model).get("forward"), "kernels"):
        forward = vars(model).pop("forward").original
        if getattr(forward, "__func__", None) is not type(model).forward:
            model.forward = forward


class Gate:
    def __init__(
        self, kernels: KernelSet, forward: Any, model: torch.nn.Module, own_hooks: Hooks, path: str = ""
    ) -> None:
        # torch.export reads `forward.__code__`.
        functools.update_wrapper(self, forward, (*functools.WRAPPER_ASSIGNMENTS, "__code__"), updated=())
        self.model = model
        self.original = forward
        self.kernels = kernels
        self._path = path
        # Hooks that the model came with, such as weight_norm's, are traced with it.
        self._own_hooks = own_hooks
        self._hooked_places = tuple(place for place, _ in own_hooks)
        self._hook_watch: HookWatch | None = None  # made later: a deep copy's model is not whole yet
        self._parameters = inspect.signature(forward)
        self._untraceable: dict[Hashable, Miss] = {}
        self._snapshots: Snapshots = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _tell_of_compiling(self.kernels.package)
            return self.original(*args, **kwargs)
        if _is_on("AUTOKERNEL_DISABLE"):
            return self.original(*args, **kwargs)
        if not self.kernels.entry_modules[self._path]:
            return self._call(args, kwargs)
        with tokens_in_rows(args, kwargs) as arguments:
            return self._call(*arguments)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            axes = self.kernels.entry_modules[self._path]
            call = read_call(self._path, self._parameters, axes, args, kwargs)
            miss = self._refusal(call.signature, (args, kwargs))
        except AttributeError as error:  # some of what the gate asks torch is private
            miss = _unknown_torch(error)
        if miss is not None:
            self._report(miss)
            return self.original(*args, **kwargs)
        result, record = self.kernels.recorded(self._run_traced, call)
        if record.miss or not record.graphs:
            self._report(record.miss or Miss("graph", "Dynamo did not trace this call"))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "Gate":
        copies = copy.deepcopy((self.original, self.model), memo)
        return type(self)(self.kernels, *copies, self._own_hooks, self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_gate(self.kernels.package, self.original, self.model, self._own_hooks, self._path)

    def _refusal(self, signature: str, inputs: Any) -> Miss | None:
        self._hook_watch = self._hook_watch or HookWatch(self.model)
        if torch.is_grad_enabled() and _needs_gradients(self.model, inputs):
            return Miss("gradients", "gradients are on; call the model under torch.no_grad()")
        if _is_transformed():
            return Miss("transform", "the model is being traced, exported or transformed")
        if torch._C._is_any_autocast_enabled():
            return Miss("autocast", "autocast is on")
        if (
            global_hooks._global_forward_hooks
            or global_hooks._global_forward_pre_hooks
            or self._hook_watch.hooks() != self._own_hooks
        ):
            return Miss("hooks", "forward hooks were added or removed")
        return self.kernels.refusal(signature)

    def _run_traced(self, call: EntryCall) -> Any:
        # Instances share entries, so a second one costs no trace. Dynamo does not notice hooks on a module
        # that had none, and these modes would use up its eight recompiles: each gets an entry of its own.
        key: Hashable = (
            call.signature,
            tuple(call.kwargs),
            self._hooked_places,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )
        record = self.kernels.record
        if not (miss := self._untraceable.get(key)):
            try:
                return self._enter(key, call)
            except _NoTraceError as error:
                miss = error.args[0]
        result = self.original(*call.args, **call.kwargs)
        record.miss = self._untraceable[key] = miss  # the call was sound, so another trace would fail too
        return result

    def _enter(self, key: Hashable, call: EntryCall) -> Any:
        entries = self.kernels.entries
        if key not in entries:
            with one_trace_at_a_time:
                if key not in entries:
                    try:
                        make_importable(self.model)
                        entry = Traced(self.kernels.backend)
                    except Exception as error:
                        raise _NoTraceError(_unknown_torch(error)) from error
                    try:
                        return self._call_entry(entry, call)
                    finally:
                        entries[key] = entry
        return self._call_entry(entries[key], call)

    def _call_entry(self, entry: Traced, call: EntryCall) -> Any:
        try:
            return call.through(entry, self.original, self._snapshots)
        except torch._dynamo.exc.TorchDynamoException as error:
            if self.kernels.record.graphs:  # running the model again would repeat their effects
                raise
            reason = f"Dynamo cannot trace this call ({type(error).__name__})"
            raise _NoTraceError(Miss("graph", reason)) from error

    def _report(self, miss: Miss) -> None:
        if miss.kind == "graph" and any(module.training for module in self.model.modules()):
            miss = Miss("training", f"{miss.reason}, and the model is in training mode; call model.eval()")
        self.kernels.count_miss(miss, strict=_is_on("AUTOKERNEL_STRICT"))


class _NoTraceError(Exception):
    """Holds the miss. None of the model has run."""


def _unknown_torch(error: Exception) -> Miss:
    return Miss("torch", f"torch {torch.__version__} does not work as expected here: {error!r}")


def _tell_of_compiling(package: str) -> None:
    if not _is_on("AUTOKERNEL_DISABLE"):
        message = (
            f"{package} runs the original code under torch.compile; call the model itself for its kernels"
        )
        warnings.warn(message, MissWarning, stacklevel=1)


# Dynamo runs it while tracing, and adds nothing to the graph. The decorator for that would import Dynamo.
_tell_of_compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def _is_transformed() -> bool:
    return (
        torch._C._is_tracing()
        or torch.compiler.is_exporting()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _needs_gradients(model: torch.nn.Module, inputs: Any) -> bool:
    values = itertools.chain(model.parameters(), tree_leaves(inputs))
    return any(getattr(value, "requires_grad", False) for value in values)
