"""Takes over the calls of one Python function for a while, whoever holds a reference to it."""

import contextlib
import functools
import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

Handler = Callable[[dict[str, Any]], Any]  # takes every argument by name, defaults included

_PLAIN = (bool, int, float, str, type(None))


def is_plain(value: object) -> bool:
    return all(map(is_plain, value)) if type(value) in (tuple, list) else type(value) in _PLAIN  # type: ignore


def find_function(model: torch.nn.Module, module: str, name: str) -> FunctionType | None:
    """Under its decorators. A model file has no fixed module name, so it is looked for through the model."""
    homes = [vars(sys.modules[module])] if module in sys.modules else []
    homes += [getattr(inspect.unwrap(type(each).forward), "__globals__", {}) for each in model.modules()]
    found = (inspect.unwrap(home[name]) for home in homes if callable(home.get(name)))
    return next((function for function in found if isinstance(function, FunctionType)), None)


def definition(*functions: FunctionType) -> str:
    """A hash of their sources, and of the helpers and constants that they name."""
    queue, parts = list(functions), []
    for function in queue:
        code = _known_code.get(function, function.__code__)
        parts.append(inspect.getsource(code).strip())
        for name in sorted(_names(code) & function.__globals__.keys()):
            value = function.__globals__[name]
            helper = inspect.unwrap(value) if isinstance(value, FunctionType) else None
            if is_plain(value):
                parts.append(f"{name} = {value!r}")
            elif isinstance(helper, FunctionType) and is_users(helper) and helper not in queue:
                queue.append(helper)
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def is_users(value: FunctionType | type) -> bool:
    return (value.__module__ or "").partition(".")[0] not in ("torch", *sys.stdlib_module_names)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


_known_code: dict[FunctionType, CodeType] = {}  # while another thread intercepts, a function lacks its own


def _trampoline(*args: Any, **kwargs: Any) -> Any:
    dispatch: Any = "replaced by the dispatcher"
    return dispatch(*args, **kwargs)


class Interception:
    """The function's code is swapped only while some thread is inside `by`. Others run the original."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        code = _known_code[function] = function.__code__
        self._original = FunctionType(code, function.__globals__, None, function.__defaults__)
        self._original.__kwdefaults__ = function.__kwdefaults__
        self.signature = inspect.signature(self._original)
        constants = [self._dispatch if isinstance(c, str) else c for c in _trampoline.__code__.co_consts]
        self._detour = _trampoline.__code__.replace(co_consts=tuple(constants))
        self._thread = threading.local()
        self._swapping = threading.Lock()
        self._users = 0

    @contextlib.contextmanager
    def by(self, handler: Handler) -> Iterator[None]:
        outer, self._thread.handler = getattr(self._thread, "handler", None), handler
        self._count(+1)
        try:
            yield
        finally:
            self._count(-1)
            self._thread.handler = outer

    def original(self, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, arguments)  # type: ignore[arg-type]
        return self._original(*bound.args, **bound.kwargs)

    def _count(self, change: int) -> None:
        with self._swapping:
            self._users += change
            self._function.__code__ = self._detour if self._users else self._original.__code__

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        handler = getattr(self._thread, "handler", None)
        if handler is None:
            return self._original(*args, **kwargs)
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        self._thread.handler = None  # a function that calls itself is replaced once
        try:
            return handler(bound.arguments)
        finally:
            self._thread.handler = handler


interception_of = functools.cache(Interception)
