"""Names a Dynamo graph by what it computes, so that another process finds its kernels again."""

import ctypes
import dataclasses
import hashlib
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

_PLAIN_TENSORS = ("Tensor", "Parameter", "FakeTensor")
_LIBRARIES = ("torch", "builtins", "operator", "_operator", "math")


def fingerprint(graph_module: GraphModule, example_inputs: Sequence[Any]) -> str:
    """Node names, file names, the values of inputs and `requires_grad` do not count."""
    lines = [str(torch.get_default_dtype()), *_graph_lines(graph_module)]
    first_position: dict[int, int] = {}
    for position, value in enumerate(example_inputs):
        if isinstance(value, torch.Tensor):
            lines.append(f"{_layout(value)} is input {first_position.setdefault(id(value), position)}")
        else:
            lines.append(_describe(value, {}))
    # GPUs are numbered as they appear, so that it does not matter which one holds the model.
    gpus: dict[str, str] = {}
    text = re.sub(r"cuda:\d+", lambda found: gpus.setdefault(found[0], f"gpu {len(gpus)}"), "\n".join(lines))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def call_signature(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """What the gate compares before Dynamo sees a call. Readable, because a miss shows it."""
    named = (f"{name}={_argument(kwargs[name])}" for name in sorted(kwargs))
    return f"({', '.join([*map(_argument, args), *named])})"


def _argument(value: Any) -> str:
    match value:
        case torch.Tensor():
            return _layout(value).partition(":")[0]  # without the GPU's number
        case None | int() | float() | str():
            return repr(value)
        case tuple() | list():
            return call_signature(value, {})
        case Mapping():
            return call_signature((), {str(key): item for key, item in value.items()})
        case _ if dataclasses.is_dataclass(value):
            return call_signature((), {f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    return type(value).__name__


def _layout(tensor: torch.Tensor) -> str:
    """All that a kernel assumes about a tensor."""
    kind = type(tensor).__name__
    subclass = "" if kind in _PLAIN_TENSORS else f"{kind} "
    if tensor.is_nested or tensor.layout != torch.strided:
        return f"{subclass}{tensor.dtype} nested or sparse on {tensor.device}"
    return f"{subclass}{tensor.dtype}{list(tensor.shape)} strides {list(tensor.stride())} on {tensor.device}"


def _graph_lines(graph_module: GraphModule) -> Iterator[str]:
    positions = {node: position for position, node in enumerate(graph_module.graph.nodes)}
    for node in positions:
        if node.op == "placeholder":
            yield node.op
            continue
        target = node.target
        if node.op in ("get_attr", "call_module"):
            owner, _, name = target.rpartition(".")
            target = getattr(graph_module.get_submodule(owner), name)
        yield f"{node.op} {_describe((target, node.args, sorted(node.kwargs.items())), positions)}"


def _describe(value: Any, positions: Mapping[Node, int]) -> str:
    match value:
        case Node():
            return f"%{positions[value]}"
        case tuple() | list():
            items = ", ".join(_describe(item, positions) for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        case dict():
            return f"dict{_describe(list(value.items()), positions)}"
        case slice():
            return f"slice{_describe((value.start, value.stop, value.step), positions)}"
        case torch.Tensor():
            return f"{_layout(value)} = {_content_hash(value)}"
        case torch.device() if value.type == "cuda":
            return str(value)
        case GraphModule():
            return "{" + "; ".join(_graph_lines(value)) + "}"
        case torch.nn.Module():
            return f"{value!r} {value.training} {_describe(value.state_dict(), positions)}"
        case torch._ops.OpOverload() | torch._ops.OpOverloadPacket() | torch._ops.HigherOrderOperator():
            return f"torch.ops.{value}"
        case types.CodeType():
            return _describe((value.co_code, value.co_names, value.co_consts), positions)
        case _ if callable(value) and hasattr(value, "__qualname__"):
            module = getattr(value, "__module__", None) or ""
            if module.partition(".")[0] in _LIBRARIES:
                return f"{module}.{value.__qualname__}"
            # The user's own function: its module's name depends on how the file was loaded.
            return f"{value.__qualname__} {_describe(getattr(value, '__code__', None), positions)}"
    return repr(value)


def _content_hash(tensor: torch.Tensor) -> str:
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
        return hashlib.sha256(ctypes.string_at(dense.data_ptr(), dense.nbytes)).hexdigest()
