"""Stands in for an entry module's `forward`, and lets only verified calls through to Dynamo."""

import contextlib
import copy
import functools
import inspect
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn.modules import module as global_hooks
from torch.utils._pytree import tree_leaves

from .dynamo import DynamoBackend, compile_entry
from .fingerprint import call_signature
from .hooks import Hooks, HookWatch
from .importable import make_importable
from .kernel_set import KernelSet
from .miss import Miss, MissWarning
from .pickling import reduce_gate

_first_call = threading.RLock()


def trace(model: torch.nn.Module, backend: DynamoBackend) -> Callable[..., Any]:
    """`model.forward` under Dynamo, with static shapes. Capture and the patch see the same graphs."""
    return functools.partial(compile_entry(backend), model.forward)


def install(model: torch.nn.Module, kernels: KernelSet, kind: "type[Gate]") -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"apply() needs a torch.nn.Module, not a {type(model).__name__}")
    if getattr(model.forward, "kernels", None) is not kernels:
        uninstall(model)
        model.forward = kind(kernels, model.forward, model, HookWatch(model).hooks())


def uninstall(model: torch.nn.Module) -> None:
    """Takes off any patch's gate. Each patch has a Gate class of its own."""
    while hasattr(vars(model).get("forward"), "kernels"):
        forward = vars(model).pop("forward").original
        if getattr(forward, "__func__", None) is not type(model).forward:
            model.forward = forward


class Gate:
    def __init__(self, kernels: KernelSet, forward: Any, model: torch.nn.Module, own_hooks: Hooks) -> None:
        # torch.export reads `forward.__code__`.
        functools.update_wrapper(self, forward, (*functools.WRAPPER_ASSIGNMENTS, "__code__"), updated=())
        self.model = model
        self.original = forward
        self.kernels = kernels
        # Hooks that the model came with, such as weight_norm's, are traced with it.
        self._own_hooks = own_hooks
        self._hooked_places = tuple(place for place, _ in own_hooks)
        self._hook_watch: HookWatch | None = None  # made later: a deep copy's model is not whole yet
        self._parameters = inspect.signature(forward)
        self._untraceable: dict[Hashable, Miss] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _tell_of_compiling(self.kernels.package)
            return self.original(*args, **kwargs)
        if _is_on("AUTOKERNEL_DISABLE"):
            return self.original(*args, **kwargs)
        try:
            signature = self._signature(args, kwargs)
            miss = self._refusal(signature, (args, kwargs))
        except AttributeError as error:  # some of what the gate asks torch is private
            miss = _unknown_torch(error)
        if miss is not None:
            self._report(miss)
            return self.original(*args, **kwargs)
        with self.kernels.recording() as record:
            result = self._run_traced(signature, args, kwargs)
        if record.miss or not record.graphs:
            self._report(record.miss or Miss("graph", "Dynamo did not trace this call"))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "Gate":
        return type(self)(self.kernels, *copy.deepcopy((self.original, self.model), memo), self._own_hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_gate(self.kernels.package, self.original, self.model, self._own_hooks)

    def _signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The same whether an input comes by position or by keyword."""
        if kwargs:
            with contextlib.suppress(TypeError):  # forward will refuse these, or a decorator takes them
                bound = self._parameters.bind(*args, **kwargs)
                return call_signature(bound.args, bound.kwargs)
        return call_signature(args, kwargs)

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

    def _run_traced(self, signature: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Instances share entries, so a second one costs no trace. Dynamo does not notice hooks on a module
        # that had none, and these modes would use up its eight recompiles: each gets an entry of its own.
        key: Hashable = (
            signature,
            tuple(kwargs),
            self._hooked_places,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )
        record = self.kernels.record
        if not (miss := self._untraceable.get(key)):
            try:
                return self._enter(key, args, kwargs)
            except _NoTraceError as error:
                miss = error.args[0]
        result = self.original(*args, **kwargs)
        record.miss = self._untraceable[key] = miss  # the call was sound, so another trace would fail too
        return result

    def _enter(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entries = self.kernels.entries
        if key not in entries:
            with _first_call:
                if key not in entries:
                    try:
                        make_importable(self.model)
                        entry = compile_entry(self.kernels.backend)
                    except Exception as error:
                        raise _NoTraceError(_unknown_torch(error)) from error
                    try:
                        return self._call_entry(entry, args, kwargs)
                    finally:
                        entries[key] = entry
        return self._call_entry(entries[key], args, kwargs)

    def _call_entry(self, entry: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return entry(self.original, *args, **kwargs)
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
