import functools
import graphlib
import random
from collections import Counter

import pytest
import safetensors.torch
import torch
from capture_models import Function, capture_module, example
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from autokernel.capture.model_file import import_file
from autokernel.capture.problem_file import write_problems
from autokernel.capture.regions import cut_regions
from autokernel.capture.tensors import spec_of

EXAMPLES = ["encoder", "decoder", "convnet"]


@functools.cache
def captured(name):
    model, inputs = example(name)
    (graph,), notes = capture_module(model, *inputs)
    assert not notes
    return graph, cut_regions(graph), tree_leaves(model(*inputs))


def names(regions):
    return Counter(region.name for region in regions)


def run_with_problems(graph, regions, folder):
    """Runs the graph from its records alone, with each region replaced by its problem file."""
    problems = write_problems(regions, folder, 0)
    values = {"torch": torch, "aten": torch.ops.aten}
    values.update(zip(graph.record.arguments, graph.arguments(), strict=True))

    def run_region(region):
        place = region.occurrence()
        module = import_file(problems[region.id].path).Model()
        module.load_state_dict({f"w{index}": values[name] for index, name in enumerate(place.weights)})
        results = tree_leaves(module(*(values[name] for name in place.inputs)))
        values.update(zip(place.outputs, results, strict=True))

    owner = {name: region for region in regions for name in region.occurrence().members}
    statements = {statement.name: statement for statement in graph.record.statements}
    order = graphlib.TopologicalSorter()

    def need(name):
        if name in statements:
            step = owner.get(name, name)
            if step not in seen:
                seen.add(step)
                place = step.occurrence() if name in owner else None
                reads = (*place.inputs, *place.weights) if place else statements[name].reads
                order.add(step, *filter(None, map(need, reads)))
            return step

    seen = set()
    for name in graph.record.outputs:
        need(name)
    for step in order.static_order():
        if step in statements:
            values[step] = eval(statements[step].expression, values)
        else:
            run_region(step)
    return [values[name] for name in graph.record.outputs]


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("coarse_chance", [0, 0.5, 1])
def test_any_mix_of_problem_files_reproduces_the_model(name, coarse_chance, tmp_path):
    graph, regions, expected = captured(name)
    draw = random.Random(0)
    coarse = [region for region in regions if region.parts and draw.random() < coarse_chance]
    fine = [r for r in regions if not r.parts and not any(r in block.parts for block in coarse)]
    covered = [member for region in coarse + fine for member in region.occurrence().members]
    assert sorted(covered) == sorted(s.name for s in graph.record.statements if s.kind == "compute")
    torch.testing.assert_close(run_with_problems(graph, coarse + fine, tmp_path), expected, check_stride=True)


@pytest.mark.parametrize("seed", range(6))
def test_regions_of_tangled_graphs_can_be_scheduled(seed, tmp_path):
    draw = random.Random(seed)
    operators = [torch.add, torch.mul, torch.mm, lambda a, b: a.t() - b, lambda a, b: a.softmax(0) * b.mean()]
    steps = [(draw.choice(operators), draw.randint(1, 2), draw.randint(1, 6)) for _ in range(30)]

    def function(_, x):
        values = [x] * 6
        for operator, first, second in steps:
            values.append(operator(values[-first], values[-second]).tanh())
        return values[-1], values[-7]

    torch.manual_seed(seed)
    model, x = Function(function), torch.randn(4, 4)
    (graph,), _ = capture_module(model, x)
    regions = cut_regions(graph)
    parts = [part for region in regions for part in region.parts]
    for chosen in ([r for r in regions if not r.parts], [r for r in regions if r not in parts]):
        torch.testing.assert_close(run_with_problems(graph, chosen, tmp_path), list(model(x)))


def test_spelled_out_attention_and_gelu_are_one_region_each_and_layers_share_ids():
    _, regions, _ = captured("encoder")
    for word, anchors in (("softmax", 2), ("tanh", 1)):
        found = [r for r in regions if not r.parts and word in "".join(r.lines)]
        assert len(found) == 3
        assert len({region.id for region in found}) == 1
        assert sum("mm.default" in line for line in found[0].lines) == anchors
        assert len(found[0].outputs) == 1
    assert sorted(len(region.parts) for region in regions if region.parts) == [2, 2, 2, 3, 3, 3]


def test_a_decoder_is_cut_at_its_residual_stream():
    _, regions, _ = captured("decoder")
    counts = names(regions)
    assert counts["mm_attention_block"] == counts["mm_block"] == 2
    assert (counts["mm_silu"], counts["mm_mul"], counts["mm_add"], counts["mm"]) == (2, 2, 4, 6)
    assert counts["clone_attention"] == 2
    assert not any("cos" in line for region in regions for line in region.lines)


def test_convolutions_take_their_epilogues_and_run_channels_last():
    _, regions, _ = captured("convnet")
    (residual,) = [region for region in regions if region.name == "convolution_batch_norm_add_relu"]
    assert [residual.spec(node).strides[1] for node in (*residual.inputs, *residual.outputs)] == [1, 1, 1]


def test_wide_one_dimensional_convolutions_run_channels_last(tmp_path):
    model = nn.Sequential(
        *(nn.Conv1d(3, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.ConstantPad1d((4, 0), 0.0)),
        *(nn.Conv1d(32, 40, 3, dilation=2), nn.BatchNorm1d(40), nn.ConvTranspose1d(40, 32, 4, 2, 1, 1)),
    )
    x = torch.randn(2, 3, 21)
    (graph,), _ = capture_module(model, x)
    regions = cut_regions(graph)
    (middle,) = [region for region in regions if region.name == "constant_pad_nd_convolution_batch_norm"]
    assert [middle.spec(node).strides[1] for node in (*middle.inputs, *middle.outputs)] == [1, 1]
    (result,) = run_with_problems(graph, regions, tmp_path)
    torch.testing.assert_close(result, model(x), check_stride=True)


def test_no_region_spans_an_effect():
    (graph,), _ = capture_module(Function(lambda _, x: (x.sin() + torch.rand(4)).cos()), torch.randn(4))
    assert names(cut_regions(graph)) == {"sin": 1, "add_cos": 1}


def test_literals_and_weights_tell_regions_apart():
    def function(self, x, y):
        return x * 2, y * 2, y * 3, x[0] + self.count, x[0] + y[0]

    (graph,), _ = capture_module(Function(function), torch.randn(2, 4), torch.randn(2, 4))
    ids = [region.id for region in cut_regions(graph)]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 4


@pytest.mark.parametrize("name", EXAMPLES)
def test_problem_files_stand_alone_and_match_their_stored_tensors(name, tmp_path):
    _, regions, _ = captured(name)
    for problem in write_problems(regions, tmp_path, 0).values():
        file = import_file(problem.path)
        with FakeTensorMode():
            file.Model(*file.get_init_inputs())(*file.get_inputs())
        model, inputs = file.Model(), file.get_inputs()
        assert all(result.isfinite().all() for result in tree_leaves(model(*inputs)))
        stored = [*problem.inputs, *problem.state.values()]
        made = [*inputs, *(model.state_dict()[key] for key in problem.state)]
        assert [spec_of(tensor) for tensor in made] == [tensor.spec for tensor in stored]
        for tensor in stored:
            assert safetensors.torch.load_file(tmp_path / tensor.file)["tensor"].shape == tensor.spec.shape


def test_indices_and_masks_are_marked(tmp_path):
    _, regions, _ = captured("encoder")
    problems = write_problems(regions, tmp_path, 0)

    def domains(word):
        region = next(region for region in regions if word in region.name)
        return [(tensor.valid_range, tensor.is_mask) for tensor in problems[region.id].inputs]

    assert domains("embedding") == [((0, 49), False)]
    assert domains("where") == [((0, 1), True)]
    assert domains("softmax") == [(None, False), (None, True)]


def test_an_expanded_buffer_is_stored_dense(tmp_path):
    model, x = Function(lambda self, x: x + self.count), torch.randn(3, 4)
    model.count = torch.randn(4).expand(3, 4)
    (graph,), _ = capture_module(model, x)
    torch.testing.assert_close(run_with_problems(graph, cut_regions(graph), tmp_path), [model(x)])


@pytest.mark.parametrize(
    ("reduce", "blocks"), [(lambda x: x.max(-1).values.sum(-1), 1), (lambda x: x.softmax(-1), 0)]
)
def test_a_product_and_a_reduction_of_it_make_a_coarse_region(reduce, blocks):
    model = Function(lambda _, query, texts: reduce(torch.einsum("qd,ntd->nqt", query, texts)))
    (graph,), _ = capture_module(model, torch.randn(4, 8), torch.randn(3, 5, 8))
    assert [len(region.parts) for region in cut_regions(graph) if region.parts] == [2] * blocks
