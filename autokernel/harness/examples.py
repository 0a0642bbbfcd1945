"""A problem's inputs and weights: the real ones, and those that a case draws."""

import copy
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves, tree_map

from autokernel.capture.dims import declared_dims
from autokernel.capture.domains import looks_like_mask
from autokernel.capture.model_file import ModelFile, user_code
from autokernel.core.problem import Problem, StoredTensor
from autokernel.harness import draws
from autokernel.harness.cases import EXAMPLE, Axes, Case, Sizes
from autokernel.harness.draws import Example


class Examples:
    """Everything here lies in the host's memory."""

    def __init__(self, problem: Problem, file: ModelFile, seed: int) -> None:
        self._problem, self._file, self._seed = problem, file, seed
        if problem.inputs is not None:
            self._inputs: list[Any] = [self._read(entry) for entry in problem.inputs]
        else:
            self._inputs = tree_map(lambda x: _unlabelled(x) if torch.is_tensor(x) else x, file.inputs())
        shapes = {i: tuple(x.tensor.shape) for i, x in enumerate(self._inputs) if isinstance(x, Example)}
        self.axes = Axes(shapes, declared_dims(file, list(map(shapes.get, range(len(self._inputs))))))

    def states(self, model: torch.nn.Module) -> dict[bool, dict[str, Any]]:
        """The problem's own weights, and re-drawn ones. Both pass through the model, so that ties hold."""
        stored = {name: self._read(entry) for name, entry in (self._problem.state or {}).items()}
        if stored:
            with user_code(self._file.path, "loading the stored weights"):
                model.load_state_dict({name: entry.tensor for name, entry in stored.items()})
        original = copy.deepcopy(model.state_dict())
        random = self._random("weights")
        for name, weight in model.state_dict().items():
            if isinstance(weight, torch.Tensor):
                weight.copy_((stored.get(name) or _unlabelled(original[name])).as_other_weight(random))
        return {False: original, True: copy.deepcopy(model.state_dict())}

    def suits(self, case: Case) -> bool:
        if self._problem.inputs is not None and 0 in dict(case.sizes).values():
            return False  # Dynamo traces an empty axis apart, so a region never meets one
        if case.whole_rows:
            return any(map(_is_boolean, self._inputs))
        return not case.other_scalars or any(isinstance(x, float) for x in tree_leaves(self._inputs))

    def draw(self, case: Case) -> tuple[str, list[Any]]:
        """The case's title and inputs."""
        if case.id == EXAMPLE.id:
            return case.title, tree_map(lambda x: x.tensor if isinstance(x, Example) else x, self._inputs)
        # The layouts share their values, and so one answer.
        random = self._random("views" if case.layout_shift is not None else case.id)
        layouts = list(draws.LAYOUTS.items())
        sizes = dict(case.sizes)
        inputs, notes = [], []

        def draw(x: Any) -> Any:
            if case.other_scalars and isinstance(x, float):
                return 0.75 * x or 0.25
            return x.draw(x.tensor.shape, case.distribution, random) if isinstance(x, Example) else x

        for index, example in enumerate(self._inputs):
            if not isinstance(example, Example):
                inputs.append(tree_map(draw, example))
                continue
            values = example.draw(self.axes.shape(index, sizes), case.distribution, random)
            values = _within_axes(values, example, self.axes.sizes, sizes)
            if case.whole_rows and _is_boolean(example):
                values = draws.with_whole_rows(values)
            note = str(list(values.shape))
            if case.layout_shift is not None or case.expanded:
                shifted = layouts[(index + (case.layout_shift or 0)) % len(layouts)]
                name, layout = ("expanded", draws.expanded) if case.expanded else shifted
                values = layout(values)
                note += f" {name}, strides {list(values.stride())}"
            inputs.append(values)
            notes.append(note)
        return f"{case.description} (inputs: {'; '.join(notes)})", inputs

    def nudged(self, inputs: list[Any], number: int, step: float, *, off_zero: bool) -> list[Any]:
        """The inputs in fp64, moved by up to `step`. Each odd number undoes the one before it twice
        over, so that one of the two crosses whatever threshold an input lies on."""
        random = torch.Generator().manual_seed(number // 2)

        def nudge(value: Any, example: Any) -> Any:
            if not isinstance(example, Example) or example.is_mask or not value.is_floating_point():
                return value
            offsets = torch.rand(value.shape, generator=random).to(value.device, torch.float64)
            offsets = offsets.mul_(2).sub_(1).mul_(-step if number % 2 else step)
            offsets *= value.where(value != 0, 1e-30) if off_zero else value
            return draws.with_strides(offsets.nan_to_num_().add_(value), value.stride())

        return tree_map(nudge, inputs, self._inputs)

    def _random(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{purpose} {self._seed}".encode()))

    def _read(self, stored: StoredTensor) -> Example:
        path = self._problem.folder / stored.file
        with user_code(path, "reading a stored tensor"):
            values = load_file(path)["tensor"].reshape(stored.spec.shape)
        return Example(draws.with_strides(values, stored.spec.strides), stored.valid_range, stored.is_mask)


def _is_boolean(example: Any) -> bool:
    if not isinstance(example, Example) or not example.tensor.dim() or not example.tensor.numel():
        return False
    return example.tensor.dtype == torch.bool or (example.is_mask and bool(example.tensor.max() == 1))


def _unlabelled(tensor: torch.Tensor) -> Example:
    tensor = tensor.detach().cpu()
    comparable = tensor.numel() > 0 and not tensor.is_complex()
    # Scores with a few masked places are still scores.
    return Example(tensor, is_mask=comparable and looks_like_mask(tensor) and len(tensor.unique()) <= 2)


def _within_axes(
    values: torch.Tensor, example: Example, usual: Sizes, sizes: Mapping[str, int]
) -> torch.Tensor:
    """Integers that could be positions or lengths along a dynamic axis shrink with it."""
    if values.dtype not in (torch.int32, torch.int64) or not values.numel() or example.is_mask:
        return values
    least, most = (int(end) for end in example.tensor.aminmax())
    for name, size in sizes.items():
        if size < most <= usual[name] or size == most < usual[name]:
            # A position stays below the size. A length may reach it, and stays positive.
            smaller = (values * size // min(usual[name], most + 1)).clamp(min=min(1, max(0, least), size))
            values = smaller.where(values >= 0, values)
    return values
