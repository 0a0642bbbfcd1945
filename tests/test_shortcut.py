"""A repeated call skips Dynamo's wrappers, and must still notice all that Dynamo would."""

import gc
import sys

import pytest
import torch
from torch import nn

from autokernel.runtime.entry import trace


class Scaled(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.linear, self.scale, self.breaks = nn.Linear(3, 3), 2.0, breaks
        self.activation = lambda x: x.relu()

    def forward(self, x):
        x = self.activation(self.linear(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return x * self.scale


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def traced(model):
    """The call, and for each graph that it runs, whether one of Dynamo's wrappers was above it."""
    wrapped = []

    def backend(graph, _):
        def run(*args):
            wrapped.append("eval_frame" in sys._getframe(1).f_code.co_filename)
            return graph.forward(*args)

        return run

    return trace(model, backend), wrapped


def test_a_repeated_call_runs_its_graph_directly():
    model, x = Scaled(), torch.randn(2, 3)
    call, wrapped = traced(model)
    for _ in range(3):
        assert torch.equal(call(x), model(x))
    assert wrapped == [True, False, False]


def test_a_call_with_a_graph_break_stays_with_dynamo():
    model, x = Scaled(breaks=True), torch.randn(2, 3)
    call, wrapped = traced(model)
    for _ in range(2):
        assert torch.equal(call(x), model(x))
    assert wrapped == [True] * 4


def replace_activation(model):
    model.activation = None
    gc.collect()  # the next function may get the old one's address
    model.activation = lambda x: x.sigmoid()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "scale", 3.0),
        lambda model: setattr(model, "linear", nn.Linear(3, 5)),
        replace_activation,
        lambda _: torch._dynamo.reset(),
    ],
)
def test_a_change_is_traced_again(change):
    model, x = Scaled(), torch.randn(2, 3)
    call, wrapped = traced(model)
    call(x), call(x)
    change(model)
    for _ in range(2):
        assert torch.equal(call(x), model(x))
    assert wrapped == [True, False, True, False]


def test_a_stance_of_the_compiler_is_obeyed():
    call, wrapped = traced(Scaled())
    call(torch.randn(2, 3))
    with torch.compiler.set_stance("force_eager"):
        call(torch.randn(2, 3))
    assert wrapped == [True]
