"""What PyTorch computes during a call, and whether a candidate's kernels add anything to it."""

import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autokernel.harness.memory import bytes_of, is_allocation
from autokernel.harness.precision import LightDispatchMode

# An operator's name, and the elements of its largest operand and of its first result.
Operation = tuple[str, int, int]
_Content = tuple[int, int]
_MOVES = {"clone", "copy", "_to_copy", "cat", "stack", "constant_pad_nd", "repeat", "fill", "zero"}
_FREE = {"_unsafe_view", "set", "resize", "_local_scalar_dense", "lift_fresh", "record_stream", "is_pinned"}


def computes(operations: Iterable[Operation]) -> bool:
    """Whether any does more than move data."""
    return any(name not in _MOVES for name, _, _ in operations)


def repeats(candidate: Iterable[Operation], reference: Iterable[Operation]) -> bool:
    """Whether the candidate has PyTorch run every operator of the reference, at full size."""
    needed = Counter(reference)
    return computes(needed) and needed <= Counter(candidate)


def names(operations: Iterable[Operation]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name, _, _ in operations))


class Provenance:
    """Follows values by their bytes. What PyTorch makes of inputs, weights and constants is PyTorch's.

    Other bytes were written by a kernel, unless a call on other inputs met them too: those are constants,
    such as prepared weights. So a kernel that only copies, or that writes zeros, adds nothing.
    """

    def __init__(self) -> None:
        self._constants: set[_Content] = set()
        self._foreign: set[_Content] = set()
        self.begin([])

    def begin(self, inputs: list[torch.Tensor]) -> None:
        self._constants, self._foreign = self._foreign, set()
        self._unread, self._inputs = inputs, set[_Content]()
        self._derived: set[_Content] = set()  # from the inputs, by PyTorch alone
        self._fixed: set[_Content] = set()  # from constants alone

    def read(self, operands: list[torch.Tensor]) -> set[_Content] | None:
        """Before an operator runs: the set that its results will belong to, if any."""
        self._inputs |= set(map(_content, self._unread))
        self._unread = []
        contents = set(map(_content, operands))
        foreign = contents - self._inputs - self._derived - self._fixed
        self._foreign |= foreign
        if foreign - self._constants:
            return None
        return self._derived if contents & (self._inputs | self._derived) else self._fixed

    def all_from_pytorch(self, outputs: list[torch.Tensor]) -> bool:
        made = self._derived - self._inputs
        return bool(made and outputs) and all(_content(output) in made for output in outputs)


class Ledger(LightDispatchMode):
    """Lists the ATen operators that do work: views and allocations do none."""

    def __init__(self, provenance: Provenance | None = None) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._provenance = provenance

    def beside(self) -> "Ledger":
        """For another thread of the same call."""
        other = Ledger(self._provenance)
        other.operations = self.operations
        return other

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        kwargs = kwargs or {}
        if (
            func.is_view
            or name in _FREE
            or func.namespace not in ("aten", "prims", "mkldnn", "mkl", "onednn")
        ):
            return func(*args, **kwargs)
        if torch._C._current_graph_task_id() != -1:  # a backward pass may be PyTorch's
            return func(*args, **kwargs)
        # A destination's old bytes are not read.
        read = args[1:] if name in ("copy", "fill", "zero") else args
        operands = _dense([read, {key: value for key, value in kwargs.items() if key != "out"}])
        if is_allocation(func) and name != "clone":
            operands = []
        origin = self._provenance.read(operands) if self._provenance and operands else None
        result = func(*args, **kwargs)
        results = _dense(result)
        if origin is not None:
            origin.update(map(_content, results))
        if operands and results:
            self.operations.append((name, max(each.numel() for each in operands), results[0].numel()))
        return result


def _dense(tree: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [each for each in tensors if each.layout == torch.strided and not each.is_meta]


def _content(tensor: torch.Tensor) -> _Content:
    with torch._C._DisableTorchDispatch():
        data = bytes_of(tensor).cpu().numpy()
    return len(data), zlib.crc32(data.data)
