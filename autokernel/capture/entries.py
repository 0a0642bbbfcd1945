"""Chooses the modules whose calls are traced, and the axes of their tensors that vary."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autokernel.capture.model_file import ModelFile, as_call
from autokernel.capture.variation import Probe, Variation
from autokernel.runtime.varying import tensors_by_path

Axes = dict[str, tuple[str | None, ...]]  # by a tensor's path: a name or None for each axis

_FEWEST_STEPS = 3
_MOST_SETTINGS = 2  # of a step's arguments that are no tensors: each would be a graph of its own


class Entries(NamedTuple):
    modules: dict[str, Axes]  # by path. Empty: the model itself, at fixed shapes
    probes: list[Probe]  # the calls, besides the example, that meet all their graphs


class _Call(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # by path among the arguments
    takes_tokens: bool
    settings: str


def find_entries(file: ModelFile, model: torch.nn.Module) -> Entries:
    """The network under a generation loop, or else the model itself."""
    calls: dict[str, list[_Call]] = {}
    watch = functools.partial(_outermost_calls, model, calls)
    if networks := _networks(model):
        with watch():
            file.run(model, file.inputs())
    if any(_is_generation(calls.get(path, [])) for path in networks):
        if file.placement and file.placement.for_gpu:  # a growing cache would leave nothing to replay
            return Entries({}, [])
        steps = [path for path in calls if _has_parts(model.get_submodule(path))]
        probes = Variation(file, model, steps).for_capture(watch)
        return Entries({path: _seen_to_vary(calls[path]) for path in steps}, probes)
    variation = Variation(file, model)
    if not variation.dims:
        return Entries({}, [])
    inputs = file.inputs()
    found = tensors_by_path(inspect.signature(model.forward), *as_call(file.keywords, inputs))
    axes = {
        path: tuple(named.get(axis) for axis in range(tensor.dim()))
        for index, named in variation.dims.items()
        for path, tensor in found.items()
        if tensor is inputs[index]
    }
    return Entries({"": axes}, variation.for_capture())


def _has_parts(module: torch.nn.Module) -> bool:
    return next(module.children(), None) is not None


def _networks(model: torch.nn.Module) -> list[str]:
    """The paths of the submodules that could be a loop's network: they hold most of the weights."""

    def weights(module: torch.nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    half = weights(model) / 2
    return [
        path for path, each in model.named_modules() if path and _has_parts(each) and weights(each) > half
    ]


def _is_generation(steps: Sequence[_Call]) -> bool:
    """Whether one module is called over and over, on tokens of new shapes."""
    return (
        len(steps) >= _FEWEST_STEPS
        and all(step.takes_tokens for step in steps)
        and any(step.shapes != steps[0].shapes for step in steps)
        and len({step.settings for step in steps}) <= _MOST_SETTINGS
    )


@contextlib.contextmanager
def _outermost_calls(model: torch.nn.Module, calls: dict[str, list[_Call]]) -> Iterator[None]:
    """Adds to `calls`, by the path of the submodule, unless the block raises."""
    depth = 0
    seen: list[tuple[str, _Call]] = []

    def enter(path: str, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            seen.append((path, _describe(module, args, kwargs)))

    def leave(*_: object) -> None:
        nonlocal depth
        depth -= 1

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(functools.partial(enter, path), with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
    for path, call in seen:
        calls.setdefault(path, []).append(call)


def _describe(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
    tensors = tensors_by_path(inspect.signature(module.forward), args, kwargs)
    dense = {name: tensor for name, tensor in tensors.items() if not tensor.is_nested}
    return _Call(
        shapes={name: tuple(tensor.shape) for name, tensor in dense.items()},
        takes_tokens=any(tensor.dtype in (torch.int32, torch.int64) for tensor in dense.values()),
        settings=repr([each for each in (*args, *kwargs.values()) if isinstance(each, int | float | str)]),
    )


def _seen_to_vary(calls: Sequence[_Call]) -> Axes:
    """An axis gets the name of an earlier one that had the same size in each of its calls."""
    ranks = {path: len(shape) for call in calls for path, shape in call.shapes.items() if 0 not in shape}
    groups: dict[str, dict[int, int]] = {}  # by name: the size in each call
    axes: Axes = {}
    for path, rank in ranks.items():
        shapes = {
            n: call.shapes[path] for n, call in enumerate(calls) if len(call.shapes.get(path, ())) == rank
        }
        names = tuple(
            _name(axis, {n: shape[axis] for n, shape in shapes.items()}, groups) for axis in range(rank)
        )
        if any(names):
            axes[path] = names
    return axes


def _name(axis: int, sizes: dict[int, int], groups: dict[str, dict[int, int]]) -> str | None:
    for name, group in groups.items():
        if sizes.items() <= group.items():
            return name
    if len(set(sizes.values())) == 1:
        return None
    name = f"{'length' if axis else 'batch'}{len(groups) or ''}"
    groups[name] = sizes
    return name
