"""Cuts a captured graph into regions, and gives equal regions one id."""

from dataclasses import dataclass
from functools import cached_property

from torch.fx import Node

from autokernel.capture.blocks import merge_blocks
from autokernel.capture.fusion import fuse
from autokernel.capture.graphs import CapturedGraph
from autokernel.capture.operators import base, is_anchor, is_copy, is_elementwise, is_view, readers, value
from autokernel.capture.partition import Partition, products
from autokernel.capture.printing import Namer, expression, label
from autokernel.capture.symbols import Spelled, arguments_of, shape_of, sizes_named
from autokernel.core.graph import Occurrence, TensorSpec
from autokernel.core.record import digest
from autokernel.runtime.memory import placement

_NAME_WORDS = 4


@dataclass(eq=False)
class Region:
    """One occurrence. No node in `inputs`, `weights` or `outputs` is a view."""

    graph: CapturedGraph
    operators: list[Node]
    parts: tuple["Region", ...] = ()

    @cached_property
    def members(self) -> list[Node]:
        return list(
            dict.fromkeys(node for operator in self.operators for node in (operator, *products(operator)))
        )

    @cached_property
    def body(self) -> list[Node]:
        """The members, each preceded by the views that it is the first to read."""
        nodes: dict[Node, None] = {}

        def add(node: Node) -> None:
            for view in filter(is_view, node.all_input_nodes):
                add(view)
            nodes[node] = None

        for member in self.members:
            add(member)
        return list(nodes)

    @cached_property
    def sources(self) -> list[Node]:
        """The inputs and weights, in the order of their first use."""
        read = dict.fromkeys(base(source) for member in self.members for source in member.all_input_nodes)
        return [node for node in read if node not in self.members]

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.sources if not self.graph.is_fixed(node)]

    @property
    def weights(self) -> list[Node]:
        return [node for node in self.sources if self.graph.is_fixed(node)]

    @cached_property
    def outputs(self) -> list[Node]:
        return [node for node in self.members if not set(self.members).issuperset(readers(node))]

    @cached_property
    def sizes(self) -> list[Node]:
        """The graph's size arguments that it depends on."""
        shown = arguments_of(size for node in self.inputs for size in shape_of(node))
        return list(dict.fromkeys([*shown, *(size for node in self.body for size in sizes_named(node))]))

    @cached_property
    def rulers(self) -> list[Node]:
        """The sizes that no input has as an axis. The problem takes each as a tensor of that length."""
        shapes = (size for node in self.inputs for size in shape_of(node))
        shown = arguments_of(size for size in shapes if isinstance(size, Spelled) and size.formula.is_Symbol)
        return [node for node in self.sizes if node not in shown]

    @cached_property
    def dynamic_dims(self) -> dict[int, dict[int, str]]:
        names = self.local_names
        axes = [
            {axis: size.text(names) for axis, size in enumerate(shape_of(node)) if isinstance(size, Spelled)}
            for node in self.inputs
        ]
        axes += [{0: names[node]} for node in self.rulers]
        return {index: named for index, named in enumerate(axes) if named}

    @cached_property
    def local_names(self) -> dict[Node, str]:
        """Names that depend on structure alone."""
        namer = Namer()
        return {
            **{node: f"x{index}" for index, node in enumerate(self.inputs)},
            **{node: f"self.w{index}" for index, node in enumerate(self.weights)},
            **{node: f"n{index}" for index, node in enumerate(self.sizes)},
            **{node: namer.fresh(label(node)) for node in self.body},
        }

    @cached_property
    def lines(self) -> list[str]:
        """The body of the problem's `forward`."""
        names = self.local_names
        returned = ", ".join(names[node] for node in self.outputs)
        device = "x0.device" if self.graph.for_gpu else None
        statements = [f"{names[node]} = {expression(node, names, device)}" for node in self.body]
        places = {
            size: f"x{index}.shape[{axis}]"
            for index, axes in reversed(self.dynamic_dims.items())
            for axis, size in axes.items()
        }
        sizes = [f"{names[node]} = {places[names[node]]}" for node in self.sizes]
        return [*sizes, *statements, f"return {returned}"]

    @cached_property
    def id(self) -> str:
        specs: list[object] = [self.spec(node) for node in self.sources]
        if self.graph.for_gpu:  # devices differ in the strides that they give to axes of size 1
            specs = [(s.shape, placement(s.shape, s.strides), s.dtype) for s in map(self.spec, self.sources)]
        for index, node in enumerate(self.inputs):  # whatever the sizes were when it was captured
            if axes := self.dynamic_dims.get(index):
                spec = self.spec(node)
                shape = [axes.get(axis, size) for axis, size in enumerate(spec.shape)]
                order = sorted(
                    (axis for axis, size in enumerate(shape) if size != 1), key=spec.strides.__getitem__
                )
                specs[self.sources.index(node)] = shape, order, spec.dtype
        return digest(repr((self.lines, specs)))[:10]

    @property
    def name(self) -> str:
        if self.parts:
            heavy = [node for node in self.operators if is_anchor(node)] or self.operators
            return "_".join([*list(dict.fromkeys(map(label, heavy)))[:_NAME_WORDS], "block"])
        telling = sorted(self.operators, key=lambda node: (is_copy(node), is_elementwise(node)))
        words = list(dict.fromkeys(map(label, telling)))[:_NAME_WORDS]
        return "_".join(word for word in dict.fromkeys(map(label, self.operators)) if word in words)

    def spec(self, node: Node) -> TensorSpec:
        return self.graph.specs[self.graph.names[node]]

    def occurrence(self) -> Occurrence:
        def named(nodes: list[Node]) -> tuple[str, ...]:
            return tuple(self.graph.names[node] for node in nodes)

        return Occurrence(
            graph=self.graph.record.fingerprint,
            members=named(self.members),
            inputs=named([*self.inputs, *self.rulers]),
            weights=named(self.weights),
            outputs=named(self.outputs),
            sizes=named(self.sizes),
        )


def cut_regions(graph: CapturedGraph) -> list[Region]:
    """The fine regions, then the coarse ones. Any choice of them that does not overlap can be scheduled."""
    partition = Partition(graph)
    fuse(partition)
    fine = {group: Region(graph, partition.ordered(group)) for group in partition.groups()}
    fine = {group: region for group, region in fine.items() if _makes_a_problem(region)}
    coarse = [
        Region(graph, partition.ordered(frozenset().union(*block)), tuple(fine[group] for group in block))
        for block in merge_blocks(graph, partition, fine)
    ]
    return [*fine.values(), *coarse]


def _makes_a_problem(region: Region) -> bool:
    border = [value(node) for node in (*region.sources, *region.outputs)]
    return bool(region.inputs) and all(tensor.numel() and not tensor.is_complex() for tensor in border)
