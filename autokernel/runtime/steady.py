"""Answers most of Dynamo's guards on a model by the versions of its dictionaries, in far fewer reads."""

import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

Arguments = dict[str, Any]
Check = Callable[[Arguments], bool]

_MODEL = "L['forward'].__self__"
# While a snapshot holds, these cannot come out differently.
_SETTLED = {
    *("TYPE_MATCH", "ID_MATCH", "EQUALS_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NONE_MATCH", "NOT_NONE"),
    *("DICT_CONTAINS", "DICT_LENGTH", "LENGTH_CHECK", "TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD"),
}
_PROBES = 100  # enough for the interpreter to specialise the write
_IMMUTABLE = (types.NoneType, bool, int, float, str, tuple)
_TENSORS = (torch.nn.Parameter, torch.Tensor)


class SteadyGuards:
    """Splits one trace's guards into those that a `Snapshot` vouches for, and the rest."""

    def __init__(self, root: Any) -> None:
        if not _versions_move():
            raise NotImplementedError("a module's attributes can change unseen")
        self._modules: list[str] = []
        self._dictionaries: list[str] = []
        self._tensors: list[str] = []
        self._skipped: set[str] = set()
        for argument in root.get_child_managers():
            for manager in argument.get_child_managers():
                if manager.get_source() == _MODEL:
                    self._visit(manager)
        self._check_rest: Check = root.clone_manager(self._is_kept).check
        lists = (f"[{', '.join(each)}]" for each in (self._modules, self._dictionaries, self._tensors))
        self._watched = compile(", ".join(lists), "<guards>", "eval")

    def snapshot(self, arguments: Arguments) -> "Snapshot":
        return Snapshot(self._check_rest, *eval(self._watched, {"L": arguments}))

    def _is_kept(self, manager: Any) -> bool:
        return manager.get_source() not in self._skipped

    def _visit(self, manager: Any) -> bool:
        """Whether all of its guards can be skipped."""
        kind, source = manager.get_type_of_guarded_value(), manager.get_source()
        if kind is dict:
            way = "DictGetItemGuardAccessor"
            if not source.endswith(".__dict__"):
                self._dictionaries.append(source)
        elif issubclass(kind, torch.nn.Module):
            way = "GetGenericDictGuardAccessor"
            self._modules.append(source)
        elif kind in (*_TENSORS, *_IMMUTABLE):
            way = None
        else:
            return False
        settled = [type(guard).__name__ in _SETTLED for guard in manager.get_leaf_guards()]
        settled += [accessor == way and self._visit(child) for accessor, child in _children(manager)]
        if all(settled):
            self._skipped.add(source)
            if kind in _TENSORS:
                self._tensors.append(source)
        return all(settled)


@functools.cache
def _versions_move() -> bool:
    """Python 3.13.0 does not report every write to an object's dictionary."""
    module, versions = torch.nn.Module(), set()
    for number in range(_PROBES):
        module.training = bool(number % 2)
        versions.add(torch._C._dynamo.guards.dict_version(vars(module)))
    return len(versions) == _PROBES


def _children(manager: Any) -> Iterator[tuple[str, Any]]:
    for accessor, child in zip(manager.get_accessors(), manager.get_child_managers(), strict=True):
        yield type(accessor).__name__, child
    for pair in getattr(manager, "get_key_value_managers", dict)().values():
        yield from (("DictGetItemGuardAccessor", child) for child in pair if child is not None)


class Snapshot:
    """Of one model. Take it before the whole guards are checked."""

    def __init__(
        self, check_rest: Check, modules: list[Any], dictionaries: list[Any], tensors: list[Any]
    ) -> None:
        self.check_rest, self._dictionaries = check_rest, dictionaries
        tensors = list({id(each): each for each in tensors}.values())  # TensorGuards refuses repeats
        self._layouts = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        # What the model lets go of must be freed at once, and a module's dictionaries hold its weights.
        self._modules = [weakref.ref(each, lambda _: dictionaries.clear()) for each in modules]
        self._tensors = list(map(weakref.ref, tensors))
        self._marks = self._read()

    def unchanged(self) -> bool:
        try:
            return self._read() == self._marks and self._layouts.check(*map(operator.call, self._tensors))
        except TypeError:  # a module is gone
            return False

    def _read(self) -> tuple[object, ...]:
        version: Any = torch._C._dynamo.guards.dict_version
        modules: list[Any] = list(map(operator.call, self._modules))
        return (
            # The guards on inputs go on using the dispatch state of the last whole check.
            torch._C._dispatch_tls_local_include_set().raw_repr(),
            torch._C._dispatch_tls_local_exclude_set().raw_repr(),
            list(map(type, modules)),
            list(map(version, map(vars, modules))),
            list(map(version, self._dictionaries)),
            list(map(len, self._dictionaries)),  # from Python 3.12 on, filling an empty one keeps its version
        )
