"""Stands in for an entry module's `forward`, and lets only verified calls through to Dynamo."""

import contextlib
import copy
import functools
import inspect
import itertools
import os
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn.modules import module as global_hooks
from torch.utils._pytree import tree_leaves

from .fingerprint import call_signature
from .hooks import Hooks, HookWatch
from .importable import make_importable
from .kernel_set import GraphFunction, KernelSet
from .miss import Miss

DynamoBackend = Callable[[torch.fx.GraphModule, list[Any]], GraphFunction]

_first_call = threading.RLock()


def trace(model: torch.nn.Module, backend: DynamoBackend) -> Callable[..., Any]:
    """`model.forward` under Dynamo, with static shapes. Capture and the patch see the same graphs."""
    return functools.partial(_compile_entry(backend), model.forward)


def install(model: torch.nn.Module, kernels: KernelSet, kind: "type[Gate] | None" = None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"apply() needs a torch.nn.Module, not a {type(model).__name__}")
    if getattr(model.forward, "kernels", None) is not kernels:
        uninstall(model)
        model.forward = (kind or Gate)(model, model.forward, kernels, HookWatch(model).hooks())


def uninstall(model: torch.nn.Module) -> None:
    """Takes off any patch's gate. Each patch has a Gate class of its own."""
    while hasattr(vars(model).get("forward"), "kernels"):
        forward = vars(model).pop("forward").original
        if getattr(forward, "__func__", None) is not type(model).forward:
            model.forward = forward


class Gate:
    def __init__(self, model: torch.nn.Module, forward: Any, kernels: KernelSet, own_hooks: Hooks) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.model = model
        self.original = forward
        self.kernels = kernels
        # Hooks that the model came with, such as weight_norm's, are traced with it.
        self._own_hooks = own_hooks
        self._hooked_places = tuple(place for place, _ in own_hooks)
        self._hook_watch: HookWatch | None = None  # made later: a deep copy's model is not whole yet
        self._parameters = inspect.signature(forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _is_on("AUTOKERNEL_DISABLE"):
            return self.original(*args, **kwargs)
        signature = self._signature(args, kwargs)
        miss = self._refusal(signature, (args, kwargs))
        if miss is not None:
            self._report(miss)
            return self.original(*args, **kwargs)
        with self.kernels.recording() as record:
            try:
                result = self._run_traced(signature, args, kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                if record.graphs:  # running the model again would repeat their effects
                    raise
                self._report(Miss("graph", f"Dynamo cannot trace this call ({type(error).__name__})"))
                return self.original(*args, **kwargs)
        miss = record.miss if record.graphs else Miss("graph", "Dynamo did not trace this call")
        if miss is not None:
            self._report(miss)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "Gate":
        return type(self)(*copy.deepcopy((self.model, self.original), memo), self.kernels, self._own_hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        """Native code cannot be pickled: a model that is saved whole loads as the original."""
        return getattr, (self.model, "forward")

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
        entries = self.kernels.entries
        if key not in entries:
            with _first_call:
                if key not in entries:
                    make_importable(self.model)
                    entry = _compile_entry(self.kernels.backend)
                    try:
                        return entry(self.original, *args, **kwargs)
                    finally:
                        entries[key] = entry
        return entries[key](self.original, *args, **kwargs)

    def _report(self, miss: Miss) -> None:
        if miss.kind == "graph" and any(module.training for module in self.model.modules()):
            miss = Miss("training", f"{miss.reason}, and the model is in training mode; call model.eval()")
        self.kernels.count_miss(miss, strict=_is_on("AUTOKERNEL_STRICT"))


def _compile_entry(backend: DynamoBackend) -> Callable[..., Any]:
    # Dynamo keeps its cache, and counts recompiles, per code object: each entry gets its own.
    entry = types.FunctionType(_enter.__code__.replace(), globals())
    return torch.compile(entry, backend=backend, dynamic=False)


def _enter(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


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
