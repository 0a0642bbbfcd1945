"""A repeated call skips Dynamo's wrappers, and must still notice all that Dynamo would."""

import gc
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from autokernel.runtime.entry import trace
from autokernel.runtime.steady import SteadyGuards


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
def seeded_and_without_gradients():
    torch.manual_seed(0)  # with some weights the ReLU gives only zeros, which hide a change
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


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1), Scaled(), nn.LayerNorm(3))
        self.factors, self.options = [2.0], {}
        self.last = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.ZeroPad1d((1, 0)))

    def forward(self, x):
        return self.last(self.layers(x)) * self.factors[0] + self.options.get("shift", 0.0)


class Doubling(nn.LeakyReLU):
    def forward(self, x):
        return 2 * x


DEEP_CHANGES = {
    "a setting": lambda model: setattr(model.layers[1], "negative_slope", 0.9),
    "a submodule": lambda model: model.layers.__setitem__(1, nn.Tanh()),
    "one more submodule": lambda model: model.layers.append(nn.Tanh()),
    "a class": lambda model: setattr(model.layers[1], "__class__", Doubling),
    "an instance's forward": lambda model: setattr(model.layers[0], "forward", torch.sin),
    "all attributes": lambda model: setattr(model.layers[1], "__dict__", vars(nn.LeakyReLU(0.9))),
    "a parameter": lambda model: setattr(model.layers[0], "bias", None),
    "a parameter's shape": lambda model: setattr(model.layers[2].linear.bias, "data", torch.ones(1)),
    "a buffer's strides": lambda model: model.last[0].running_var.set_(torch.rand(6)[::2]),
    "a tuple": lambda model: setattr(model.last[1], "padding", (0, 1)),
    "a list's item": lambda model: model.factors.__setitem__(0, 5.0),
    "an empty dictionary": lambda model: model.options.update({"shift": 1.0}),
    "a lost submodule": lambda model: model.layers.__delitem__(3),
}


@pytest.mark.parametrize("change", DEEP_CHANGES)
def test_a_change_behind_skipped_guards_is_noticed(change):
    model, x = Nested(), torch.randn(8, 3)
    call, wrapped = traced(model)
    before = [call(x) for _ in range(3)][-1]
    DEEP_CHANGES[change](model)
    for _ in range(3):
        assert torch.equal(call(x), model(x))
    assert not torch.equal(before, model(x))
    assert wrapped == [True, False, False] * 2


@pytest.mark.skipif(sys.version_info[:3] == (3, 13, 0), reason="its dictionaries miss some writes")
def test_the_guards_of_plain_submodules_are_skipped_until_one_changes():
    model, x = Nested(), torch.randn(8, 3)
    call, _ = traced(model)
    call(x)
    whole_checks = []
    with mock.patch.object(
        SteadyGuards, "snapshot", autospec=True, side_effect=SteadyGuards.snapshot
    ) as taken:
        for step in range(4):
            if step == 2:
                model.layers[0].note = "no guard reads this"
            call(x)
            whole_checks.append(taken.call_count)
    assert whole_checks == [1, 1, 2, 2]
    for part in ("['layers']._modules['0']", "['last']._modules['0']", ".padding"):
        assert any(source.endswith(part) for source in taken.call_args[0][0]._skipped)


@pytest.mark.parametrize("change", [lambda model: model.to("meta"), DEEP_CHANGES["a lost submodule"]])
def test_weights_that_the_model_lets_go_of_are_freed_without_a_call(change):
    model = Nested()
    call, _ = traced(model)
    for _ in range(3):
        call(torch.randn(8, 3))
    weight = weakref.ref(model.layers[3].weight)
    change(model)
    gc.collect()
    assert weight() is None


def test_a_dispatch_mode_is_noticed():
    call, wrapped = traced(Nested())
    for _ in range(3):
        call(torch.randn(8, 3))
    with FlopCounterMode(display=False):
        call(torch.randn(8, 3))
    assert wrapped.count(False) == 2


def test_a_stance_of_the_compiler_is_obeyed():
    call, wrapped = traced(Scaled())
    call(torch.randn(2, 3))
    with torch.compiler.set_stance("force_eager"):
        call(torch.randn(2, 3))
    assert wrapped == [True]
