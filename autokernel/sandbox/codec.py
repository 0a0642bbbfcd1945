"""Values as JSON and raw memory. Reading them runs no code of the sender's choice, unless it is trusted."""

import dataclasses
import importlib
import json
import pickle
import sys
from collections import OrderedDict
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class CodecError(Exception):
    """The message holds something other than data."""


def encode(value: object) -> tuple[bytes, list[Any]]:
    """The value's structure, and the bytes objects and tensor storages that it refers to."""
    encoder = _Encoder()
    return json.dumps(encoder.encode(value)).encode(), encoder.blocks


def decode(structure: bytes | bytearray, blocks: list[Any], *, trusted: bool) -> Any:
    try:
        return _Decoder(blocks, trusted).decode(json.loads(structure))
    except CodecError:
        raise
    except Exception as error:
        raise CodecError(f"a malformed value ({type(error).__name__}: {str(error)[:300]})") from error


class _Encoder:
    def __init__(self) -> None:
        self.blocks: list[Any] = []
        self._storages: dict[tuple[object, ...], int] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *map(self.encode, value)]
        if kind is dict:
            return ["dict", *([self.encode(key), self.encode(item)] for key, item in value.items())]
        if kind is OrderedDict:  # a state dict keeps its modules' versions in an attribute
            return ["ordered", self.encode(dict(value)), self.encode(getattr(value, "_metadata", None))]
        if kind is bytes:
            return ["bytes", self._block(value)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if kind.__module__ == "numpy" and not hasattr(value, "__len__") and hasattr(value, "item"):
            return self.encode(value.item())
        if kind.__module__.startswith("autokernel.") and (fields := _fields(value)) is not None:
            return ["object", kind.__module__, kind.__name__, self.encode(fields)]
        return self._from_torch(value) or ["pickle", self._block(pickle.dumps(value)), kind.__name__]

    def _from_torch(self, value: Any) -> list[Any] | None:
        if (torch := sys.modules.get("torch")) is None:
            return None
        kind = type(value)
        if kind is torch.Size:
            return ["size", *value]
        if kind in (torch.dtype, torch.device):
            return [kind.__name__, str(value)]
        if kind not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return None
        if value.is_quantized or value.is_nested or value.is_meta:
            return None
        tensor = value.detach().resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        key = (storage.device, storage.data_ptr(), storage.nbytes())
        if key not in self._storages:  # views of one storage stay views of one storage
            self._storages[key] = self._block(storage)
        layout = [tensor.shape, tensor.stride(), tensor.storage_offset()]
        flags = [value.requires_grad, kind is torch.nn.Parameter]
        return ["tensor", self._storages[key], str(tensor.dtype), str(tensor.device), layout, *flags]

    def _block(self, block: Any) -> int:
        self.blocks.append(block)
        return len(self.blocks) - 1


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, Enum):
        return {"name": value.name}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


class _Decoder:
    def __init__(self, blocks: list[Any], trusted: bool) -> None:
        self._blocks, self._trusted = blocks, trusted

    def decode(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case [str(kind), *items] if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](map(self.decode, items))
            case ["dict", *pairs]:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case ["ordered", items, metadata]:
                ordered = OrderedDict(self.decode(items))
                if metadata is not None:
                    vars(ordered)["_metadata"] = self.decode(metadata)
                return ordered
            case ["bytes", index]:
                return bytes(memoryview(self._blocks[index]))
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["path", text]:
                return Path(text)
            case ["object", module, name, fields]:
                return _object(module, name, self.decode(fields))
            case ["pickle", index, _] if self._trusted:
                return pickle.loads(self._blocks[index])
            case ["pickle", _, name]:
                raise CodecError(f"a {str(name)[:80]}, which is neither plain data nor a dense tensor")
        return self._for_torch(node)

    def _for_torch(self, node: Any) -> Any:
        import torch

        match node:
            case ["size", *sizes]:
                return torch.Size(sizes)
            case ["device", name]:
                return torch.device(name)
            case ["dtype", name] if isinstance(
                dtype := vars(torch)[name.removeprefix("torch.")], torch.dtype
            ):
                return dtype
            case ["tensor", index, name, device, layout, bool(requires_grad), parameter]:
                storage = self._blocks[index] = self._blocks[index].to(device=torch.device(device))
                whole = torch.empty(0, dtype=self._for_torch(["dtype", name]), device=storage.device)
                if whole.is_quantized or whole.is_meta:
                    raise CodecError("a tensor that is not dense")
                tensor = whole.set_(storage).as_strided(*layout).detach()  # as_strided checks the bounds
                if parameter:
                    return torch.nn.Parameter(tensor, requires_grad)
                return tensor.requires_grad_(requires_grad)
        raise CodecError("a malformed value")


def _object(module: str, name: str, fields: dict[str, Any]) -> object:
    """One of this package's own classes that only hold data."""
    if module.startswith("autokernel.") and "__" not in module:
        kind = vars(importlib.import_module(module))[name]
        if isinstance(kind, type) and kind.__module__ == module:
            if issubclass(kind, BaseModel):
                return kind.model_validate(fields)
            if issubclass(kind, Enum):
                return kind[fields["name"]]
            if issubclass(kind, tuple):
                return kind(**fields)
            if dataclasses.is_dataclass(kind):
                instance = object.__new__(kind)
                for field in dataclasses.fields(kind):
                    object.__setattr__(instance, field.name, fields[field.name])
                return instance
    raise CodecError(f"a {name[:80]}, which is not plain data")
