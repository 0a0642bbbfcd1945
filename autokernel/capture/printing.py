"""Nodes as Python source."""

import builtins
import keyword
import math
import re
from collections.abc import Mapping

import torch
from torch.fx import Node

from autokernel.capture.lowering import UnfaithfulError
from autokernel.capture.operators import WHOLE, is_attention, is_getitem, op_name
from autokernel.capture.symbols import Spelled

_RESERVED = {"torch", "aten", "self", *keyword.kwlist, *dir(builtins)}


class Namer:
    """Hands out valid identifiers, each once."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
        name = stem = stem if stem[:1].isalpha() else f"t_{stem}"
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def label(node: Node) -> str:
    """A short word for what the node computes."""
    if is_getitem(node):
        return f"{label(node.all_input_nodes[0])}_out"
    if is_attention(node):
        return "attention"
    return re.sub(r"native_|unsafe_|_legit.*|_with_indices", "", op_name(node)).strip("_") or "literal"


def expression(node: Node, names: Mapping[Node, str], device: str | None = None) -> str:
    """`device` is source to put for any device that the node names."""

    def source(argument: object) -> str:
        return device if device and isinstance(argument, torch.device) else _source(argument, names)

    arguments = [source(argument) for argument in node.args]
    if node.target is int:
        return arguments[0]
    if is_getitem(node):
        return f"{arguments[0]}[{arguments[1]}]"
    arguments += [f"{key}={source(argument)}" for key, argument in node.kwargs.items()]
    function = "torch.tensor" if node.target is torch.tensor else str(node.target)
    if function.startswith(f"{WHOLE}."):
        # The layout that was traced, which costs nothing where ATen's kernel gives it anyway.
        layout = ".transpose(1, 2).contiguous().transpose(1, 2)" if is_attention(node) else ".contiguous()"
        return f"aten{function.removeprefix(WHOLE)}({', '.join(arguments)}){layout}"
    prefix = "" if function.startswith(("aten.", "torch.")) else "torch.ops."
    return f"{prefix}{function}({', '.join(arguments)})"


def _source(argument: object, names: Mapping[Node, str]) -> str:
    match argument:
        case Node():
            return names[argument]
        case list() | tuple():
            return f"[{', '.join(_source(item, names) for item in argument)}]"
        case Spelled():
            return argument.text(names)
        case float():
            return repr(float(argument)) if math.isfinite(argument) else f'float("{argument}")'
        case complex():
            return f"complex({_source(argument.real, names)}, {_source(argument.imag, names)})"
        case None | bool() | int() | str() | torch.dtype() | torch.layout() | torch.memory_format():
            return repr(argument)
        case torch.device():  # with no index: a patch runs on whichever GPU holds the model
            return f'torch.device("{argument.type}")'
    raise UnfaithfulError(f"it passes a {type(argument).__name__} to an operator")
