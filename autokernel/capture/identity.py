"""Hashes of what a model is made of."""

import os
import sys
import sysconfig
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from autokernel.capture.tensors import content_hash
from autokernel.core.record import digest


def weights_hash(model: torch.nn.Module) -> str:
    state = {**dict(model.named_buffers()), **model.state_dict(keep_vars=True)}
    hashes = [
        (name, content_hash(tensor))
        for name, entry in state.items()
        for tensor in tree_leaves(entry)
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor)
    ]
    return digest(repr(hashes))


def source_hashes(model_path: Path) -> dict[str, str]:
    """The local files imported so far, by their paths from the model's folder."""
    imported = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    files = {Path(file).resolve() for file in imported if isinstance(file, str) and os.path.isabs(file)}
    installed = [Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]]
    local = {
        file
        for file in files
        if {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        and not any(map(file.is_relative_to, installed))
        and file.is_file()
    }
    return {
        os.path.relpath(file, model_path.parent): digest(file.read_bytes())
        for file in sorted(local | {model_path})
    }
