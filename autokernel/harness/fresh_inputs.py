"""Inputs for timed calls, with values that no cache has seen and addresses that move."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from autokernel.runtime.memory import block, span

_STEP_BYTES = 256  # addresses keep the alignment that allocators give
_PLACES = 64


class Feed:
    """Writes each call's inputs just before it, as the operator before it in a model would."""

    def __init__(self, example: Sequence[Any], device: torch.device) -> None:
        leaves, self._structure = tree_flatten(list(example))
        self._slots = [_Slot(leaf, device) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._random = random.Random()  # unseeded: a candidate must not foresee it
        self.moves = True  # a captured graph needs its addresses to stay

    def fresh(self) -> list[Any]:
        """Like the example in size and distribution, but new."""
        leaves = [
            slot.fresh(self._place(), self._random.uniform(0.75, 1)) if isinstance(slot, _Slot) else slot
            for slot in self._slots
        ]
        return tree_unflatten(leaves, self._structure)

    def exactly(self, inputs: Sequence[Any]) -> list[Any]:
        """These values, laid out as the example is."""
        leaves = [
            slot.exactly(self._place(), leaf) if isinstance(slot, _Slot) else leaf
            for slot, leaf in zip(self._slots, tree_flatten(list(inputs))[0], strict=True)
        ]
        return tree_unflatten(leaves, self._structure)

    def _place(self) -> int:
        return self._random.randrange(_PLACES) if self.moves else 0


class _Slot:
    def __init__(self, example: torch.Tensor, device: torch.device) -> None:
        self._form = example.shape, example.stride()
        self._step = _STEP_BYTES // example.element_size()
        self._span = span(*self._form)
        self._values = block(example.detach()).to(device, copy=True)
        self._memory = self._values.new_zeros(self._span + _PLACES * self._step)
        # Whole numbers are masks, counts or indices, which another scale would rob of their meaning.
        self._scales = example.is_floating_point() and example.itemsize > 1 and _has_fractions(example)
        self._shuffled_axis = None if example.is_floating_point() else _unordered_axis(example)

    def fresh(self, place: int, scale: float) -> torch.Tensor:
        start = place * self._step
        flat, tensor = self._memory[start : start + self._span], self._memory.as_strided(*self._form, start)
        if self._scales:
            torch.mul(self._values, scale, out=flat)
        elif (axis := self._shuffled_axis) is None:
            flat.copy_(self._values)
        else:
            order = torch.randperm(tensor.shape[axis]).to(tensor.device)
            tensor.copy_(self._values.as_strided(*self._form).index_select(axis, order))
        return tensor

    def exactly(self, place: int, values: torch.Tensor) -> torch.Tensor:
        tensor = self._memory.as_strided(*self._form, place * self._step)
        distinct = tuple(slice(None) if stride else slice(1) for stride in self._form[1])
        tensor[distinct] = values[distinct].to(tensor.device)
        return tensor


def _has_fractions(tensor: torch.Tensor) -> bool:
    return bool(tensor.frac().nan_to_num_().any())


def _unordered_axis(indices: torch.Tensor) -> int | None:
    """The longest axis, if shuffling along it keeps them valid: not for masks, offsets or positions."""
    if indices.dtype not in (torch.int32, torch.int64) or indices.numel() < 4 or 0 in indices.stride():
        return None
    axis = max(range(indices.dim()), key=indices.size)
    steps = indices.diff(dim=axis)
    return axis if (steps > 1).any() and (steps < -1).any() else None
