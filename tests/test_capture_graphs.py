import copy
import math

import pytest
import torch
from capture_models import Function, capture_module
from torch import nn

from autokernel.capture.replay import Replay


def replay(graph, arguments=None):
    return Replay(graph.record)(arguments or graph.arguments(), lambda *_: None)


def kinds(graph, operator):
    return [s.kind for s in graph.record.statements if s.expression.startswith(f"aten.{operator}.")]


def only_graph(function, *inputs):
    torch.manual_seed(0)
    model = Function(function)
    (graph,), notes = capture_module(model, *inputs)
    assert not notes
    return model, graph


def test_literals_print_as_python():
    def function(_, x):
        table = torch.tensor([1.5, math.inf, -math.inf, math.nan])
        return (x * table).masked_fill(x > 1, -math.inf).to(torch.float64) + torch.ones(4, device=x.device)

    x = torch.arange(8.0).view(2, 4) - 5
    model, graph = only_graph(function, x)
    torch.testing.assert_close(replay(graph)[0], model(x), equal_nan=True)


def test_writes_to_arguments_come_last_and_return_the_argument():
    def function(self, x):
        old = x.clone()
        self.count += 1
        x.mul_(2)
        return x, self.linear(old) + self.count

    x = torch.randn(4)
    model, graph = only_graph(function, x)
    assert [statement.kind for statement in graph.record.statements[-2:]] == ["effect", "effect"]
    assert set(graph.record.weights) == {"linear_weight", "linear_bias"}
    arguments = dict(zip(graph.record.arguments, graph.arguments(), strict=True))
    first_input, count = arguments["args_0"], arguments["count"]
    expected = model.linear(x) + count + 1
    result, new_count = replay(graph, list(arguments.values()))
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(first_input, x * 2)
    assert new_count is count


def test_random_draws_are_effects_and_keep_their_order():
    def function(_, x):
        return x + torch.rand(4) - torch.rand(4)

    x = torch.randn(4)
    model, graph = only_graph(function, x)
    assert kinds(graph, "rand") == ["effect", "effect"]
    torch.manual_seed(1)
    expected = model(x)
    torch.manual_seed(1)
    torch.testing.assert_close(replay(graph)[0], expected)


def test_results_share_no_memory_with_arguments_constants_or_each_other():
    def function(self, x):
        return x.clone(), x + 1, x + 1, (self.linear.weight * 2).t(), x.max(0)[0], x.max(0)[0]

    _, graph = only_graph(function, torch.randn(4, 4))
    arguments = graph.arguments()
    tensors = [*replay(graph, arguments), *arguments]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
    assert kinds(graph, "mul") == ["compute"]


def test_work_on_weights_alone_is_constant_and_idle_copies_go():
    def function(self, x):
        return (x.clone().detach() @ (self.linear.weight * 2).t() + torch.arange(4)).relu()

    _, graph = only_graph(function, torch.randn(3, 4))
    assert kinds(graph, "mul") == kinds(graph, "arange") == ["constant"]
    assert kinds(graph, "t") == ["view"]
    assert kinds(graph, "clone") == kinds(graph, "detach") == []


def test_equal_graphs_after_breaks_are_one_with_each_call_s_weights():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    class Stack(torch.nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = layer(x)
                torch._dynamo.graph_break()
            return x

    first = Layer(4, 4)
    model = Stack([first, copy.deepcopy(first), copy.deepcopy(first)])
    (graph,), _ = capture_module(model, torch.randn(2, 4))
    assert graph.record.calls == 3
    assert len(graph.record.weights) == 2
    for layer, arguments in zip(model, graph.calls, strict=True):
        assert any(argument is layer.weight for argument in arguments)


def test_branches_on_data_other_inputs_and_other_outputs():
    def function(self, x, scale, nothing):
        y = self.linear(x) * scale
        return {"y": y.relu() if y.abs().sum() > 0 else y.tanh(), "nothing": nothing}

    graphs, notes = capture_module(Function(function), torch.randn(2, 4), 1.5, None)
    assert not notes
    assert [bool(kinds(graph, "addmm")) for graph in graphs] == [True, False]
    assert kinds(graphs[1], "relu") == ["compute"]


def test_names_are_unique_identifiers_whatever_the_parameters_are_called():
    class Awkward(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("aten", "torch", "lambda", "0", "a b", "a_b", "é", "add"):
                self.register_parameter(name, torch.nn.Parameter(torch.randn(4)))

        def forward(self, x):
            return sum(self.parameters(), x)

    model, x = Awkward(), torch.randn(4)
    (graph,), _ = capture_module(model, x)
    torch.testing.assert_close(replay(graph)[0], model(x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond"),
        (lambda _, x: x.add_(1)[0], "view of an argument"),
        (lambda _, x: x.as_strided((2, 2), (1, 1), 1) * 2, "as_strided"),
        (torch.compiler.disable(lambda _, x: x), "no graph"),
    ],
)
def test_what_statements_cannot_say_is_left_out_with_a_note(function, reason):
    graphs, notes = capture_module(Function(function), torch.randn(2, 4))
    assert not graphs
    assert reason in notes[0]


PADDING = torch.arange(5) >= torch.tensor([[3], [5]])
CAUSAL = torch.nn.Transformer.generate_square_subsequent_mask(5)


@pytest.mark.parametrize(
    ("options", "masks"),
    [({}, ()), ({"norm_first": True, "activation": "gelu"}, (None, PADDING)), ({}, (CAUSAL,))],
)
def test_torch_s_fused_encoder_layer_is_spelled_out(options, masks):
    torch.manual_seed(0)
    model, x = torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options), torch.randn(2, 5, 8)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    (graph,), _ = capture_module(model, x, *masks)
    assert len(kinds(graph, "addmm")) == 6
    with torch.no_grad():
        torch.testing.assert_close(replay(graph)[0], model(x, *masks))


@pytest.mark.parametrize("need_weights", [False, True])
def test_torch_s_attention_module_is_no_opaque_operator(need_weights):
    torch.manual_seed(0)
    model = Function(lambda self, x: self.attention(x, x, x, need_weights=need_weights))
    model.attention, x = torch.nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 5, 8)
    (graph,), _ = capture_module(model, x)
    assert not kinds(graph, "_native_multi_head_attention")
    with torch.no_grad():
        torch.testing.assert_close(replay(graph), [result for result in model(x) if result is not None])


def test_a_group_norm_after_attention_over_pixels_is_captured():
    class Attended(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3)
            self.norm, self.mix = nn.GroupNorm(2, 8), nn.Linear(8, 8)

        def forward(self, x):
            x = self.first(x)
            tokens = self.mix(self.norm(x.flatten(2)).transpose(1, 2))
            x = (tokens.transpose(1, 2).reshape(x.shape) + x) / 2
            return self.last(self.norm(x))

    model, x = Attended(), torch.randn(1, 3, 4, 4)
    [graph], notes = capture_module(model, x)
    with torch.no_grad():
        torch.testing.assert_close(replay(graph), [model(x)], check_stride=True)
    assert not notes
