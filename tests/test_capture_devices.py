"""Capture for a GPU. The meta device stands in for one: it too picks other operators than the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from capture_models import capture_module
from torch import nn

from autokernel.capture import graphs
from autokernel.capture.problem_file import write_problems
from autokernel.capture.regions import cut_regions
from autokernel.capture.simplify import same_layout
from autokernel.codegen.generator import Generator
from autokernel.runtime.fingerprint import call_signature


class Step(nn.Module):
    """Has all that devices trace differently: attention, RMS norm, a wide softmax, scalars and literals."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(32), nn.Linear(32, 96)
        self.register_buffer("cache", torch.randn(2, 1, 8, 16))

    def forward(self, x, places):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        keys = self.cache.index_copy_(2, places, k[:, :1])
        visible = torch.arange(8, device=x.device) <= places[:, None]
        y = F.scaled_dot_product_attention(q, keys, keys, attn_mask=visible, enable_gqa=True)
        y = F.scaled_dot_product_attention(y, k, v, is_causal=True).transpose(1, 2).flatten(2)
        y = y * torch.tensor(2.0) + torch.tensor([1.0] * 32).to(x)
        return y.softmax(-1, dtype=torch.float32) + x.new_zeros(1, device=x.device)


def captured_on(device, model, *inputs):
    with pytest.MonkeyPatch.context() as patch:
        if device == "meta":  # it has no values to compare
            patch.setattr(graphs, "_resembles", same_layout)
        found, notes = capture_module(
            copy.deepcopy(model).to(device), *(x.to(device) for x in inputs), for_gpu=True
        )
    assert notes == []
    return found


@pytest.fixture(scope="module")
def step():
    arguments = Step().half(), torch.randn(2, 3, 32).half(), torch.arange(3)
    return arguments, captured_on("cpu", *arguments)[0]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_regions_are_the_same_on_every_device(step, device):
    arguments, on_cpu = step
    (elsewhere,) = captured_on(device, *arguments)
    assert [(r.lines, r.id) for r in cut_regions(elsewhere)] == [(r.lines, r.id) for r in cut_regions(on_cpu)]
    assert elsewhere.record.replayable and not on_cpu.record.replayable


def test_the_generator_writes_every_such_region(step, tmp_path):
    regions = [region for region in cut_regions(step[1]) if not region.parts]
    assert {"rms_norm", "attention"} <= {
        word for region in regions for word in (region.name, *region.name.split("_"))
    }
    for problem in write_problems(regions, tmp_path, 0).values():
        assert "torch.device" not in problem.path.read_text()
        assert "triton.jit" in Generator(problem.path, "triton").source({})


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.register_buffer("cache", torch.randn(2, 8, 16))

    def forward(self, x, places):
        normed = F.layer_norm(x, [16])
        q, k, v = (layer(normed) for layer in self.layers)
        k = k.softmax(-1)
        keys, values = self.cache.index_copy_(1, places, torch.stack([k, v]))
        return x + (q @ keys.T).softmax(-1) @ values


def test_the_projections_before_a_write_to_a_cache_form_a_block():
    (graph,) = captured_on("cpu", Projections(), torch.randn(1, 16), torch.tensor([3]))
    (block,) = [region for region in cut_regions(graph) if region.name == "addmm_block"]
    body = "\n".join(block.lines)
    assert body.count("aten.addmm") == 3 and "layer_norm" in body and "softmax" in body


def test_rows_go_straight_into_a_cache(step):
    record = step[1].record
    (effect,) = [statement for statement in record.statements if statement.kind == "effect"]
    assert effect.expression.startswith(f"aten.index_copy_.default({record.written[0]}, ")


class ReadsTheOldCache(Step):
    def forward(self, x, places):
        old = self.cache * 2
        return old + self.cache.index_copy_(2, places, x)


def test_a_cache_whose_old_values_are_needed_is_written_last():
    (graph,) = captured_on("cpu", ReadsTheOldCache(), torch.randn(2, 1, 3, 16), torch.arange(3))
    assert graph.record.statements[-1].expression.startswith("aten.copy_")


class PartlyOnTheHost(nn.Module):
    def forward(self, x):
        return x.relu() + torch.rand(4).exp().to(x.device)


def test_work_on_the_host_is_in_no_region_and_in_no_cuda_graph():
    (graph,) = captured_on("meta", PartlyOnTheHost(), torch.randn(4))
    assert [region.name for region in cut_regions(graph)] == ["relu", "add"]
    assert not graph.record.replayable


class UnderAutocast(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.scaled_dot_product_attention(x, x, x).float() + 1


def test_a_graph_that_cannot_be_made_neutral_keeps_its_own_operators():
    (graph,) = captured_on("cpu", UnderAutocast(), torch.randn(1, 2, 4, 8))
    assert any("for_cpu" in statement.expression for statement in graph.record.statements)


def test_a_signature_does_not_say_which_gpu():
    with torch._subclasses.FakeTensorMode():
        first, second, host = (
            call_signature([torch.empty(2, device=d)], {}) for d in ("cuda:0", "cuda:1", "cpu")
        )
    assert first == second != host
