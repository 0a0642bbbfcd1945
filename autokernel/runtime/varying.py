"""Finds the axes of a call's tensors that vary in use, and has Dynamo trace them as symbols."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

# By a tensor's path among the arguments, such as "cache.layers.0.keys": a name or None for each axis.
Axes = Mapping[str, tuple[str | None, ...]]
Place = tuple[torch.Tensor, int]
Groups = Sequence[Sequence[Place]]  # the axes of each name, which are of one size

_DEEPEST = 6
_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device}
_SEQUENCES = list, tuple
_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")


def tensors_by_path(
    parameters: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """Also those inside containers and plain objects, such as a key-value cache."""
    found: dict[str, torch.Tensor] = {}

    def visit(path: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            found[path] = value
        elif depth < _DEEPEST and not callable(value):
            members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            for key, member in enumerate(value) if isinstance(value, _SEQUENCES) else members.items():
                if (kind := type(member)) is torch.Tensor:
                    found[f"{path}.{key}"] = member
                elif kind not in _PLAIN:
                    visit(f"{path}.{key}", member, depth + 1)

    names = [name for name, each in parameters.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    for position, value in enumerate(args):
        visit(names[position] if position < len(names) else str(position), value, 0)
    for name in sorted(kwargs):
        visit(name, kwargs[name], 0)
    return found


class Varying(NamedTuple):
    """Of one call. Dynamo takes a size of 0 or 1 as fixed, so such an axis does not count."""

    groups: Groups
    names: dict[int, tuple[str | None, ...]]  # by a tensor's id
    disagreement: str | None  # a name whose axes differ in size


def find_varying(axes: Axes, tensors: Mapping[str, torch.Tensor]) -> Varying:
    groups: dict[str, list[Place]] = {}
    names = {}
    for path, named in axes.items():
        tensor = tensors.get(path)
        if tensor is not None and tensor.dim() == len(named):
            names[id(tensor)] = named
            for axis, name in enumerate(named):
                if name:
                    groups.setdefault(name, []).append((tensor, axis))
    sizes = {name: {tensor.shape[axis] for tensor, axis in group} for name, group in groups.items()}
    disagreement = next((name for name, seen in sizes.items() if len(seen) > 1), None)
    return Varying([group for name, group in groups.items() if min(sizes[name]) > 1], names, disagreement)


@contextlib.contextmanager
def marked(groups: Groups) -> Iterator[None]:
    """Marks that stayed would change what the caller's own torch.compile makes of these tensors."""
    places = [place for group in groups for place in group]
    unmarked = [tensor for tensor, _ in places if _MARKS[0] not in vars(tensor)]
    for tensor, axis in places:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    try:
        yield
    finally:
        for tensor in unmarked:
            for mark in _MARKS:
                vars(tensor).pop(mark, None)


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(1, size) for size in shape[axis + 1 :]) for axis in range(len(shape)))


@contextlib.contextmanager
def tokens_in_rows(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Tokens and masks in row-major order. A slice of a growing sequence has new strides at every step."""
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def in_rows(value: Any) -> Any:
        if type(value) is not torch.Tensor or value.is_floating_point() or value.layout != torch.strided:
            return value
        if value.stride() == _row_major(value.shape):
            return value
        copies.append((value, value.clone(memory_format=torch.contiguous_format)))
        return copies[-1][1]

    yield tuple(map(in_rows, args)), {name: in_rows(value) for name, value in kwargs.items()}
    for original, copy in copies:
        if not torch.equal(original, copy):  # the model wrote to it
            original.copy_(copy)
