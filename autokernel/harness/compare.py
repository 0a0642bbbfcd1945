"""The one comparison: an output may be about as far from the fp64 result as rounding explains."""

import copy
import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autokernel.harness.tolerance import ExpectedTensor

Leaves = dict[str, Any]

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def compare(actual: Any, eager: Any, exact: Any, nudged: Sequence[Any] = ()) -> str | None:
    """Why `actual` is wrong, or None.

    `eager` is the reference's output and `exact` its output in fp64. `nudged` are fp64 outputs for inputs
    that were moved by a few roundings: they show where the problem itself is ill-conditioned.
    """
    return Expectation(eager, exact, nudged).mismatch(leaves(actual))


def leaves(tree: Any, name: str = "output", _parents: tuple[int, ...] = ()) -> Leaves:
    """The tensors and plain values in nested containers and objects, by path."""
    if isinstance(tree, torch.Tensor) and tree.is_complex():
        return {f"{name}.real": tree.real, f"{name}.imag": tree.imag.resolve_neg()}
    if isinstance(tree, (torch.Tensor, *_PLAIN)):
        return {name: tree}
    if id(tree) in _parents or callable(tree):
        return {}
    if isinstance(tree, Mapping):
        children = {f"{name}[{key!r}]": child for key, child in tree.items()}
    elif isinstance(tree, list | tuple):
        children = {f"{name}[{index}]": child for index, child in enumerate(tree)}
    elif hasattr(tree, "__dict__"):
        children = {f"{name}.{key}": child for key, child in vars(tree).items()}
    else:
        return {name: tree if hasattr(tree, "__len__") else f"a {type(tree).__name__}"}
    found: Leaves = {}
    for path, child in children.items():
        found |= leaves(child, path, (*_parents, id(tree)))
    return found


def form_of(value: Any) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if torch.is_tensor(value) else type(value).__name__


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if all(each.is_cpu and each.is_contiguous() for each in (first, second)):
        return not _memcmp(first.data_ptr(), second.data_ptr(), first.nbytes)  # several times torch's speed
    second = second.to(first.device)
    if first.is_floating_point():
        integer = getattr(torch, f"int{8 * first.element_size()}")
        first, second = first.view(integer), second.view(integer)
    return torch.equal(first, second)


class Expectation:
    """What `compare` learns from the reference, kept so that many candidates can be held to it."""

    def __init__(
        self,
        eager: Any,
        exact: Any,
        nudged: Sequence[Any] = (),
        *,
        tipped: Sequence[Leaves] = (),
        flat: bool = False,
    ) -> None:
        """With `flat`, the outputs are `leaves` already."""
        eager_leaves, exact_leaves, *nudged_leaves = (
            tree if flat else leaves(tree) for tree in (eager, exact, *nudged)
        )
        self._leaves: Leaves = {}
        for name, value in eager_leaves.items():
            if isinstance(value, torch.Tensor):
                value = ExpectedTensor(
                    value, exact_leaves.get(name), [each.get(name) for each in nudged_leaves]
                )
                value.spare_rows_like([each.get(name) for each in tipped])
            self._leaves[name] = value

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self._leaves.values() if isinstance(leaf, ExpectedTensor))

    @property
    def answers(self) -> dict[str, torch.Tensor]:
        """The fp64 results, rounded to the outputs' dtypes."""
        tensors = {name: leaf for name, leaf in self._leaves.items() if isinstance(leaf, ExpectedTensor)}
        return {name: leaf.exact.reshape(leaf.shape) for name, leaf in tensors.items()}

    @property
    def devices(self) -> dict[str, str]:
        return {
            name: leaf.device.type for name, leaf in self._leaves.items() if isinstance(leaf, ExpectedTensor)
        }

    def forward_only(self) -> "Expectation":
        part = copy.copy(self)
        part._leaves = {
            name: leaf for name, leaf in self._leaves.items() if not name.startswith("the gradient")
        }
        return part

    def scale(self, name: str) -> float:
        """The size against which that output's errors are judged."""
        return self._leaves[name].typical

    def mismatch(
        self, actual: Leaves, devices: Mapping[str, str] | None = None, *, skip_nan: bool = False
    ) -> str | None:
        """`devices` says where tensors lay that were copied to get here."""
        if actual.keys() != self._leaves.keys():
            return f"returned {_some(actual)}, but the reference returns {_some(self._leaves)}"
        for name, expected in self._leaves.items():
            if isinstance(expected, ExpectedTensor):
                if fault := expected.mismatch(actual[name], (devices or {}).get(name), skip_nan=skip_nan):
                    return f"{name} {fault}"
            elif not _same_value(actual[name], expected):
                return f"{name} is {actual[name]!r:.80}, but the reference gives {expected!r:.80}"
        return None


def _same_value(actual: Any, expected: Any) -> bool:
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=1e-5) or (math.isnan(actual) and math.isnan(expected))
    equal = actual == expected
    return equal if isinstance(equal, bool) else bool(equal.all())


def _some(found: Leaves) -> str:
    return ", ".join(list(found)[:6]) + (f" and {len(found) - 6} more" if len(found) > 6 else "") or "nothing"
