"""Copies of a model that give its eager and fp64 outputs, also where a second set of weights has no room."""

import copy
from collections.abc import Collection
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_map_only

from autokernel.capture.model_file import ModelFile
from autokernel.harness.precision import Float64Mode
from autokernel.runtime.gate import gates_in, uninstall

_SHARED_FROM_BYTES = 1 << 20  # smaller parameters may be state, which a twin must not write to


def without_patch(model: torch.nn.Module) -> torch.nn.Module:
    """The original model, on the same weights and submodules."""
    gated = gates_in(model)
    original = with_own_modules(model, gated)
    for path in gated:
        uninstall(original.get_submodule(path))
    return original


def with_own_modules(model: torch.nn.Module, paths: Collection[str]) -> torch.nn.Module:
    """A model whose modules at `paths` can get other attributes. All else is shared with `model`."""
    if not paths:
        return model
    own = copy.copy(model)
    own._modules = dict(model._modules)
    for name, child in model.named_children():
        below = [rest for first, _, rest in (path.partition(".") for path in paths) if first == name]
        own._modules[name] = with_own_modules(child, below)
    return own


def has_room_for_fp64(model: torch.nn.Module) -> bool:
    """With as much again to spare for the copy that it is made from, and for activations."""
    weights = list(model.parameters())
    gpu = next((weight.device for weight in weights if weight.is_cuda), None)
    free = torch.cuda.mem_get_info(gpu)[0] if gpu else psutil.virtual_memory().available
    return 2 * 8 * sum(weight.numel() for weight in weights) < free


def twin_of(model: torch.nn.Module, file: ModelFile, *, shares_weights: bool) -> torch.nn.Module:
    shared = {id(weight): weight for weight in model.parameters() if shares_weights and _is_large(weight)}
    try:
        twin = copy.deepcopy(model, dict(shared))
    except (TypeError, RuntimeError):  # it holds a lock, say, or weight_norm's computed weight
        twin = file.build()
        twin.load_state_dict(model.state_dict())
    return without_patch(twin)


class PieceByPiece(torch.nn.Module):
    """Runs a twin in fp64. A large weight is widened for the operator that reads it, and then freed."""

    def __init__(self, twin: torch.nn.Module) -> None:
        super().__init__()
        large = {id(weight) for weight in twin.parameters() if _is_large(weight)}
        self.twin = twin._apply(lambda tensor: tensor if id(tensor) in large else in_fp64(tensor))

    def forward(self, *inputs: Any) -> Any:
        with _SameDraws():
            return self.twin(*inputs)


class _SameDraws(Float64Mode):
    """A sampler would draw other tokens from fp64 probabilities."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.multinomial.default:
            return func(args[0].float(), *args[1:], **kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)


def in_fp64(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


def _is_large(weight: torch.Tensor) -> bool:
    return weight.nbytes >= _SHARED_FROM_BYTES
