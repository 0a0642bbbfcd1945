"""Sizes that vary between calls. Each is spelled as Python over named integers, such as "n0 * 64"."""

import functools
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from types import CodeType
from typing import Any

from .program import Buffer, Size

_FUNCTIONS = {"min": min, "max": max}
_NAME = re.compile(r"\b(?!(?:min|max|and|or|not)\b)[A-Za-z_]\w*")


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(size), {"__builtins__": _FUNCTIONS}, values) if isinstance(size, str) else size


@functools.cache
def _compiled(size: str) -> CodeType:
    return compile(size, "<size>", "eval")


def names_in(sizes: Iterable[Size]) -> list[str]:
    return list(
        dict.fromkeys(name for size in sizes if isinstance(size, str) for name in _NAME.findall(size))
    )


def is_formula(size: str, declared: Collection[str]) -> bool:
    """Whether an entry of DYNAMIC_DIMS is computed from other entries, and so is no name of its own."""
    names = names_in([size])
    return bool(names) and size not in names and all(name in declared for name in names)


def renamed(size: Size, rename: Callable[[str], str]) -> Size:
    return _NAME.sub(lambda name: rename(name[0]), size) if isinstance(size, str) else size


def sizes_of(buffer: Buffer) -> tuple[Size, ...]:
    return *buffer.shape, *(buffer.strides or ())


def with_sizes(buffer: Buffer, convert: Callable[[Size], Size]) -> Buffer:
    strides = None if buffer.strides is None else tuple(map(convert, buffer.strides))
    return replace(buffer, shape=tuple(map(convert, buffer.shape)), strides=strides)


def at(buffer: Buffer, values: Mapping[str, int]) -> Buffer:
    return with_sizes(buffer, lambda size: evaluate(size, values))


def at_generic_sizes(buffer: Buffer) -> Buffer:
    """At sizes so large and unrelated that layouts which agree there are the same."""
    return at(buffer, {name: 2**40 + zlib.crc32(name.encode()) for name in names_in(sizes_of(buffer))})


def named_axes(inputs: Iterable[str], buffers: Mapping[str, Buffer]) -> dict[str, tuple[str, int]]:
    """For each name that is by itself the size of an input's axis: that input and axis."""
    found: dict[str, tuple[str, int]] = {}
    for name in inputs:
        for axis, size in enumerate(buffers[name].shape if name in buffers else ()):
            if isinstance(size, str) and size.isidentifier():
                found.setdefault(size, (name, axis))
    return found
