"""Names a Dynamo graph by what it computes, so that another process finds its kernels again."""

import ctypes
import dataclasses
import functools
import hashlib
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

AxisNames = Mapping[int, Sequence[str | None]]  # by a tensor's id: the names of its axes that vary

_PLAIN_TENSORS = ("Tensor", "Parameter", "FakeTensor")
_LIBRARIES = ("torch", "builtins", "operator", "_operator", "math")


def fingerprint(graph_module: GraphModule, example_inputs: Sequence[Any]) -> str:
    """Node names, file names, the values of inputs and `requires_grad` do not count."""
    lines = [str(torch.get_default_dtype()), *_graph_lines(graph_module)]
    first_position: dict[int, int] = {}
    symbols: dict[str, str] = {}
    symbolic = any(isinstance(value, torch.SymInt) for value in example_inputs)
    placeholders = graph_module.graph.find_nodes(op="placeholder")

    def numbered(text: str) -> str:
        return re.sub(r"\bs\d+\b", lambda found: symbols.setdefault(found[0], f"n{len(symbols)}"), text)

    for position, value in enumerate(example_inputs):
        if isinstance(value, torch.Tensor):
            layout = _layout(placeholders[position].meta["example_value"] if symbolic else value)
            lines.append(f"{numbered(layout)} is input {first_position.setdefault(id(value), position)}")
        elif isinstance(value, torch.SymInt):
            lines.append(numbered(str(value)))
        else:
            lines.append(_describe(value, {}))
    # GPUs are numbered as they appear, so that it does not matter which one holds the model.
    gpus: dict[str, str] = {}
    text = re.sub(r"cuda:\d+", lambda found: gpus.setdefault(found[0], f"gpu {len(gpus)}"), "\n".join(lines))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def call_signature(args: Sequence[Any], kwargs: Mapping[str, Any], varying: AxisNames | None = None) -> str:
    """What the gate compares before Dynamo sees a call. Readable, because a miss shows it."""
    parts = [_argument(value, varying) for value in args]
    if kwargs:
        parts += [f"{name}={_argument(kwargs[name], varying)}" for name in sorted(kwargs)]
    return f"({', '.join(parts)})"


def _argument(value: Any, varying: AxisNames | None) -> str:
    match value:
        case torch.Tensor() if varying and id(value) in varying and value.layout == torch.strided:
            return _varying_layout(value, varying[id(value)])
        case torch.Tensor():
            return _layout(value).partition(":")[0]  # without the GPU's number
        case None | int() | float() | str():
            return repr(value)
        case tuple() | list():
            return call_signature(value, {}, varying)
        case Mapping():
            return call_signature((), {str(key): item for key, item in value.items()}, varying)
        case _ if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return call_signature((), fields, varying)
    return type(value).__name__


def _varying_layout(tensor: torch.Tensor, names: Sequence[str | None]) -> str:
    sizes = (name if name and size > 1 else str(size) for name, size in zip(names, tensor.shape, strict=True))
    order = ""
    if not tensor.is_contiguous():
        is_dense = tensor.permute(tensor.dim_order()).is_contiguous()
        order = f" in the order {list(tensor.dim_order())}" if is_dense else " with gaps"
    return f"{tensor.dtype}[{', '.join(sizes)}]{order} on {tensor.device.type}"


def _layout(tensor: torch.Tensor) -> str:
    """All that a kernel assumes about a tensor."""
    kind = type(tensor)
    if tensor.is_nested or tensor.layout != torch.strided:
        return _spell_layout(kind, tensor.dtype, None, (), tensor.device)
    spell = _known_layout if kind is torch.Tensor else _spell_layout  # a fake tensor's sizes have no hash
    return spell(kind, tensor.dtype, tensor.shape, tensor.stride(), tensor.device)


def _spell_layout(
    kind: type, dtype: torch.dtype, shape: torch.Size | None, strides: tuple[int, ...], device: torch.device
) -> str:
    subclass = "" if kind.__name__ in _PLAIN_TENSORS else f"{kind.__name__} "
    form = " nested or sparse" if shape is None else f"{list(shape)} strides {list(strides)}"
    return f"{subclass}{dtype}{form} on {device}"


_known_layout = functools.lru_cache(maxsize=1024)(_spell_layout)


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
