"""Turns expressions into statements, each in the outermost loop that it can stand in."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from autokernel.codegen import index
from autokernel.codegen.expr import Expr, walk
from autokernel.codegen.kernels import Tensor

Context = TypeVar("Context")

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@dataclass
class Scope(Generic[Context]):
    variables: Mapping[Expr, str]
    context: Context  # the printer's own state, such as which variable runs along the lanes
    guard: bool  # nothing that reads memory may leave it
    lines: list[str] = field(default_factory=list)
    names: dict[Expr, str] = field(default_factory=dict)


def indented(lines: Iterable[str], by: str) -> list[str]:
    return [by + line for text in lines for line in text.split("\n")]


def pointer_names(tensors: Sequence[Tensor]) -> dict[Tensor, str]:
    """Identifiers for a kernel's buffers. A state_dict key is not always one."""
    return {
        tensor: tensor.name
        if tensor.role != "weight" or re.fullmatch(r"w\d+", tensor.name)
        else f"weight{position}"
        for position, tensor in enumerate(tensors)
    }


class Emitter(ABC, Generic[Context]):
    floordiv: str

    def __init__(self, context: Context) -> None:
        self.scopes = [Scope({}, context, guard=False)]
        self._counter = itertools.count()

    @abstractmethod
    def format(self, expr: Expr) -> str:
        """The text of one operation, given `value` for its arguments."""

    @abstractmethod
    def assignment(self, name: str, expr: Expr, text: str) -> str: ...

    @property
    def context(self) -> Context:
        return self.scopes[-1].context

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def emit(self, *lines: str) -> None:
        self.scopes[-1].lines.extend(lines)

    @contextmanager
    def scope(
        self, variables: Mapping[Expr, str], context: Context, guard: bool = False
    ) -> Iterator[list[str]]:
        """Collects the lines of a nested block, for the caller to place."""
        self.scopes.append(Scope(variables, context, guard))
        yield self.scopes[-1].lines
        self.scopes.pop()

    def value(self, expr: Expr) -> str:
        """A name or a literal that holds `expr` here."""
        if expr.op == "var":
            return next(scope.variables[expr] for scope in reversed(self.scopes) if expr in scope.variables)
        if expr.op == "const":
            return self.format(expr)
        if expr.op == "affine" and not expr.args:
            return f"({expr.attr[1]})" if expr.attr[1] < 0 else str(expr.attr[1])
        everything = self.scopes
        self.scopes = everything[: self._home(expr) + 1]
        home = self.scopes[-1]
        if expr not in home.names:
            text = (
                self._format_index(expr)
                if expr.op in ("affine", "floordiv", "mod", "below")
                else self.format(expr)
            )
            home.names[expr] = text if text.isidentifier() else self.fresh("v")
            if not text.isidentifier():
                self.emit(self.assignment(home.names[expr], expr, text))
        self.scopes = everything
        return home.names[expr]

    def _home(self, expr: Expr) -> int:
        for depth, scope in reversed(list(enumerate(self.scopes))):
            if not expr.free.isdisjoint(scope.variables):
                return depth
            if scope.guard and any(part.op in ("load", "checked") for part in walk(expr)):
                return depth
        return 0

    def _format_index(self, expr: Expr) -> str:
        if expr.op == "below":
            return f"{self.value(expr.args[0])} < 0"
        if expr.op != "affine":
            return f"{self.value(expr.args[0])} {'%' if expr.op == 'mod' else self.floordiv} {expr.attr}"
        terms, constant = index.terms_of(expr)
        parts = [self.value(atom) if c == 1 else f"{c} * {self.value(atom)}" for atom, c in terms]
        return " + ".join([*parts, str(constant)] if constant else parts).replace("+ -", "- ")
