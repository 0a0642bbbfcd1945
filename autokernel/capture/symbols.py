"""Turns a graph's symbolic sizes into plain numbers that remember how they are spelled."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import sympy
import torch
from torch import fx
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

from autokernel.capture.lowering import UnfaithfulError
from autokernel.capture.operators import is_view
from autokernel.runtime.sizes import names_in


class Spelled(int):
    """A size that varies. As a number, it is what it was in the first call."""

    formula: sympy.Expr
    arguments: dict[sympy.Symbol, fx.Node]

    def __new__(cls, value: int, formula: sympy.Expr, known: Mapping[sympy.Symbol, fx.Node]) -> Self:
        if not formula.free_symbols <= known.keys():
            raise UnfaithfulError("it uses a size that none of its arguments gives")
        size = super().__new__(cls, value)
        size.formula = formula
        size.arguments = {symbol: node for symbol, node in known.items() if symbol in formula.free_symbols}
        return size

    def text(self, names: Mapping[fx.Node, str]) -> str:
        return _text(self.formula, tuple((symbol, names[node]) for symbol, node in self.arguments.items()))


@functools.cache
def _text(formula: sympy.Expr, names: tuple[tuple[sympy.Symbol, str], ...]) -> str:
    named = {symbol: sympy.Symbol(name, integer=True, positive=True) for symbol, name in names}
    text = PythonPrinter().doprint(formula.xreplace(named))
    if not set(names_in([text])) <= {name for _, name in names} | {"True", "False"}:
        raise UnfaithfulError(f"it computes a size as {text}")
    return text


class Symbols:
    """Of one Dynamo graph. Make it before the graph is lowered, and call `lowered` after."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._positions: dict[sympy.Symbol, int] = {}
        self._environment: Any = None
        for position, argument in enumerate(arguments):
            if isinstance(argument, torch.SymInt):
                self._environment = argument.node.shape_env
                if argument.node.expr.is_Symbol:
                    self._positions.setdefault(argument.node.expr, position)
        self._guards_of_dynamo = len(self._environment.guards) if self._environment else 0
        self._conditions: list[sympy.Expr] = []

    def lowered(self, graph: fx.Graph) -> None:
        """A patch traces without lowering, so Dynamo will not check there what lowering has assumed."""
        if self._environment:
            self._conditions = [guard.expr for guard in self._environment.guards[self._guards_of_dynamo :]]
        for check in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            self._conditions += [source.meta["val"].node.expr for source in check.all_input_nodes]
            graph.erase_node(check)
        for node in reversed(graph.nodes):
            if isinstance(node.meta.get("val"), torch.SymBool):
                if node.users:
                    raise UnfaithfulError("it passes a comparison of sizes to an operator")
                graph.erase_node(node)

    def conditions(self, graph: fx.Graph, names: Mapping[fx.Node, str]) -> tuple[str, ...]:
        open_ones = dict.fromkeys(formula for formula in self._conditions if formula is not sympy.true)
        return tuple(Spelled(1, formula, self._known(graph)).text(names) for formula in open_ones)

    def left_open(self) -> contextlib.AbstractContextManager[object]:
        """Keeps a comparison that happens to hold from fixing a symbol."""
        return self._environment.suppress_guards() if self._environment else contextlib.nullcontext()

    def settle(self, graph: fx.Graph) -> None:
        """Leaves no SymInt in the graph's arguments and results. See `shape_of` and `sizes_read`."""
        known = self._known(graph)

        def settled(size: Any) -> Any:
            if not isinstance(size, torch.SymInt):
                return size
            formula = size.node.expr
            return int(formula) if formula.is_number else Spelled(size.node.hint, formula, known)

        def fixed(tensor: Any) -> torch.Tensor:
            shape, strides = (
                [int(settled(size)) for size in sizes] for sizes in (tensor.shape, tensor.stride())
            )
            with tensor.fake_mode:
                return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)

        for node in graph.nodes if self._environment else ():
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), settled)
            if isinstance(result := node.meta.get("val"), torch.Tensor):
                node.meta["shape"] = tuple(map(settled, result.shape))
            node.meta["val"] = tree_map_only(torch.Tensor, fixed, result)

    def _known(self, graph: fx.Graph) -> dict[sympy.Symbol, fx.Node]:
        arguments = graph.find_nodes(op="placeholder")
        return {symbol: arguments[position] for symbol, position in self._positions.items()}


def inline_sizes(graph: fx.Graph) -> None:
    """Operators get sizes as values, not from nodes. Only a size that is returned keeps a node."""
    output = graph.output_node()

    def is_size(node: fx.Node) -> bool:
        return isinstance(node.meta.get("val"), torch.SymInt)

    def returned(node: fx.Node) -> fx.Node:
        if not is_size(node):
            return node
        with graph.inserting_before(output):
            return graph.call_function(int, (node.meta["val"],))

    sizes = list(filter(is_size, graph.nodes))
    for user in dict.fromkeys(user for node in sizes for user in node.users):
        replace = returned if user is output else lambda node: node.meta["val"] if is_size(node) else node
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), replace)
    for node in sizes:
        if node.op != "placeholder":
            graph.erase_node(node)


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """Empty in a graph with no symbols."""
    return node.meta.get("shape", ())


def sizes_named(node: fx.Node) -> list[fx.Node]:
    """The graph's size arguments that the node's own source text names."""
    return arguments_of(tree_leaves((node.args, node.kwargs)))


def sizes_read(node: fx.Node) -> list[fx.Node]:
    """Those, and the ones of the views that it reads."""
    views = filter(is_view, node.all_input_nodes)
    return [*sizes_named(node), *(size for view in views for size in sizes_read(view))]


def arguments_of(values: Iterable[object]) -> list[fx.Node]:
    spelled = (value for value in values if isinstance(value, Spelled))
    return list(dict.fromkeys(node for value in spelled for node in value.arguments.values()))
