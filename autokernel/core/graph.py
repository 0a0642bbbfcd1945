"""A captured graph as data, and the places where regions occur in it."""

from typing import Literal

from autokernel.core.record import Record


class TensorSpec(Record):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # an attribute of torch, such as "float32"


class Statement(Record):
    """`name = expression`: one functional ATen call, as Python that needs `torch`, `aten` and `reads`.

    A *constant* depends on weights alone and is computed once per set of weights. A *view* costs nothing
    and is repeated in each region that reads it. An *effect* (a write to an input, a random draw, an
    assertion, a GPU model's work on the CPU) runs on every call, after every statement before it, and
    belongs to no region.
    """

    name: str
    expression: str
    reads: tuple[str, ...]
    kind: Literal["constant", "view", "compute", "effect"]


class Graph(Record):
    fingerprint: str
    calls: int  # per call of the model
    arguments: tuple[str, ...]  # in Dynamo's order
    weights: tuple[str, ...]  # the arguments that are parameters or buffers and are never written
    written: tuple[str, ...]  # the arguments that it writes to
    statements: tuple[Statement, ...]  # in execution order
    outputs: tuple[str | None, ...]  # names, in Dynamo's order
    replayable: bool = False  # all that a call does is done on one GPU, so a CUDA graph can repeat it
    conditions: tuple[str, ...] = ()  # as Python: what the statements need of the arguments that are sizes


class Occurrence(Record):
    """One place where a region occurs. No name in `inputs`, `weights` or `outputs` is a view."""

    graph: str  # its fingerprint
    members: tuple[str, ...]  # the compute statements that a kernel replaces
    inputs: tuple[str, ...]  # in the order of the problem's forward arguments
    weights: tuple[str, ...]  # weights and constants: the problem's state w0, w1, ...
    outputs: tuple[str, ...]  # in the order of the problem's results
    sizes: tuple[str, ...] = ()  # the graph's sizes that the problem calls n0, n1, ...
