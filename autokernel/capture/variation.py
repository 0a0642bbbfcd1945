"""The inputs of other shapes that a model is captured, checked and raced on."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from autokernel.capture.dims import Dims, declared_dims
from autokernel.capture.index_checks import CheckedIndices
from autokernel.capture.model_file import ModelFile
from autokernel.core.errors import SetupError

Sizes = dict[str, int]
Watch = Callable[[], contextlib.AbstractContextManager[object]]  # entered around a call of the model

_MOST_NAMES = 4  # each doubles the graphs, since a size of 1 is traced apart
_ALWAYS_AFFORDABLE_ELEMENTS = 1024
_MOST_GROWTH = 3


class Probe(NamedTuple):
    inputs: list[Any]
    padded_network: type | None = None  # the class whose `generate` gets left-padded prompts

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A model file makes its own mask, but a server calls the same network with padded batches."""
        if self.padded_network is None:
            yield
            return
        generate = self.padded_network.generate  # type: ignore[attr-defined]

        def with_padding(network: Any, *args: Any, **kwargs: Any) -> Any:
            prompts = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
            if isinstance(prompts, torch.Tensor) and prompts.dim() == 2 and not prompts.is_floating_point():
                rows, length = prompts.shape
                kwargs["attention_mask"] = (
                    torch.arange(length) >= torch.arange(rows)[:, None] * 2 % length
                ).long()
            return generate(network, *args, **kwargs)

        with mock.patch.object(self.padded_network, "generate", with_padding):
            yield

    @property
    def title(self) -> str:
        shapes = ("x".join(map(str, each.shape)) for each in self.inputs if isinstance(each, torch.Tensor))
        return " and ".join(dict.fromkeys(shapes)) + (" left-padded" if self.padded_network else "")


class Variation:
    """`entries` are the paths of the modules that `model` is traced at. This runs the model."""

    def __init__(self, file: ModelFile, model: torch.nn.Module, entries: Iterable[str] = ()) -> None:
        steps = [path for path in entries if path]
        self._file, self._model, self._generates = file, model, bool(steps)
        self._example = file.inputs()
        on_gpu = file.placement and file.placement.device != "cpu"
        self._checked: Watch = CheckedIndices if on_gpu else contextlib.nullcontext
        networks = (type(model.get_submodule(path)) for path in steps)
        self._network = next((kind for kind in networks if hasattr(kind, "generate")), None)
        self.dims = _declared(file, self._example)
        if not self.dims and (steps or (file.placement and file.placement.dynamic)):
            self.dims = self._guessed()
        self._sizes = {
            name: self._example[index].shape[axis]
            for index, axes in self.dims.items()
            for axis, name in axes.items()
        }
        self._batches = {axes[0] for axes in self.dims.values() if 0 in axes}

    def for_capture(self, watch: Watch = contextlib.nullcontext) -> list[Probe]:
        """One for each graph besides the example's: every choice of the axes that have size 1."""
        if self._generates:
            return self._usable(self._for_generation(more=0), watch)
        choices = [[size, 1] if size > 1 else [1, 3] for size in self._sizes.values()]
        wanted = [dict(zip(self._sizes, sizes, strict=True)) for sizes in itertools.product(*choices)]
        return self._usable(map(self._probe, wanted[1:]), watch)

    def for_race(self) -> list[Probe]:
        """From a quarter to four times the example's sizes, as far as that stays affordable."""
        if self._generates:
            return []
        factors = [(1, 1 / 4), (1, 4), (2, 0.57), (3, 2.1), (4, 1 / 4), (4, 4), (1 / 4, 1.45), (1 / 2, 1)]
        wanted = [self._scaled(batch, length) for batch, length in factors]
        distinct = {tuple(sizes.values()): sizes for sizes in wanted if sizes != self._sizes}
        return self._usable(self._probe(sizes) for sizes in distinct.values() if self._is_affordable(sizes))

    def for_check(self) -> list[Probe]:
        """Each graph at other sizes than it was captured at, where the race does not see to that."""
        if not self._generates:
            return self.for_capture()
        probes = [self._probe(self._scaled(1, 2.7)), *self._for_generation(more=1)] if self.dims else []
        return self._usable(probes)

    def _for_generation(self, more: int) -> list[Probe]:
        def at(batch: int, extra: int) -> Sizes:
            return {
                name: batch if name in self._batches else size + extra for name, size in self._sizes.items()
            }

        is_single = all(self._sizes[name] == 1 for name in self._batches)
        probes = [self._probe(at(3 + more if is_single else 1, 2 + more))] if self.dims else []
        if self._network and self._batches:
            probes.append(self._probe(at(2 + more, 5 - more))._replace(padded_network=self._network))
        return probes

    def _scaled(self, batch: float, length: float) -> Sizes:
        return {
            name: max(1, round(size * (batch if name in self._batches else length)))
            for name, size in self._sizes.items()
        }

    def _is_affordable(self, sizes: Sizes) -> bool:
        example = sum(self._example[index].numel() for index in self.dims)
        growth = math.prod(sizes.values()) / math.prod(self._sizes.values())
        return growth <= _MOST_GROWTH or growth * example <= _ALWAYS_AFFORDABLE_ELEMENTS

    def _probe(self, sizes: Sizes, dims: Dims | None = None) -> Probe:
        inputs = self._file.inputs()
        for index, axes in (dims or self.dims).items():
            for axis in sorted(axes, reverse=True):
                inputs[index] = _resized(inputs[index], axis, sizes[axes[axis]])
        return Probe(inputs)

    def _usable(self, probes: Iterable[Probe], watch: Watch = contextlib.nullcontext) -> list[Probe]:
        """Without those that the model refuses, such as a text that is longer than its positions."""
        usable = []
        for probe in probes:
            with contextlib.suppress(SetupError), watch(), probe.applied(), self._checked():
                self._file.run(self._model, [_copy(each) for each in probe.inputs])
                usable.append(probe)
        return usable

    def _guessed(self) -> Dims:
        """The first axis as the batch, and further axes of sequences, where the model takes other sizes."""
        guesses: dict[tuple[int, int], list[int]] = {}
        for index, tensor in enumerate(self._example):
            if isinstance(tensor, torch.Tensor):
                for axis in range(tensor.dim() if tensor.dim() <= 3 else 1):
                    if tensor.shape[axis]:  # an empty axis has nothing to repeat
                        guesses.setdefault((axis, tensor.shape[axis]), []).append(index)
        dims: Dims = {}
        counts = {"batch": itertools.count(1), "length": itertools.count(1)}
        for (axis, size), indices in guesses.items():
            trial = {index: {axis: "tried"} for index in indices}
            others = (size + 1, size - 1) if size > 2 else (size + 1,)
            if any(self._usable([self._probe({"tried": other}, trial)]) for other in others):
                kind = "length" if axis else "batch"
                name = f"{kind}{next(counts[kind])}".removesuffix("1")
                for index in indices:
                    dims.setdefault(index, {})[axis] = name
        _require_few(dims)
        return dims


def _declared(file: ModelFile, inputs: Sequence[Any]) -> Dims:
    dims = declared_dims(file, [each.shape if isinstance(each, torch.Tensor) else None for each in inputs])
    sizes: Sizes = {}
    for index, axes in dims.items():
        for axis, name in axes.items():
            size = inputs[index].shape[axis]
            if sizes.setdefault(name, size) != size:
                raise SetupError(f"{file.path}: the axes that DYNAMIC_DIMS names {name!r} differ in size.")
            if not size:
                raise SetupError(
                    f"{file.path}: the axis {name!r} varies, so get_inputs() cannot leave it empty."
                )
    _require_few(dims)
    return dims


def _require_few(dims: Mapping[int, Mapping[int, str]]) -> None:
    names = sorted({name for axes in dims.values() for name in axes.values()})
    if len(names) > _MOST_NAMES:
        raise SetupError(
            f"At most {_MOST_NAMES} sizes can vary, not {', '.join(names)}. Name fewer in DYNAMIC_DIMS."
        )


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Cut, or repeated. Repeated rows are rotated, so that a kernel cannot take one for another."""
    repeats = range(-(-size // tensor.shape[axis]))
    parts = [tensor.roll(repeat, -1) if axis < tensor.dim() - 1 else tensor for repeat in repeats]
    resized = torch.cat(parts, axis).narrow(axis, 0, size)
    return torch.empty_permuted(
        resized.shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device
    ).copy_(resized)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
