import subprocess
import sys

import pytest
import torch
from capture_models import Function, capture_module

from autokernel.capture.problem_file import write_problems
from autokernel.capture.regions import cut_regions
from autokernel.capture.tensors import fits_bfloat16
from autokernel.core.errors import SetupError
from autokernel.core.profile import Ceilings, Placement, Profile
from autokernel.core.progress import Progress
from autokernel.harness.draws import Example
from autokernel.profiling.cost import Cost, region_cost, roofline
from autokernel.profiling.profile import identify, profile_model
from autokernel.profiling.profiler import Profiler

MODEL = """\
import torch
from größen import WIDTH

print("hello")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(1000, WIDTH)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, ids):
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x).relu()
        return {"x": x.cumsum(0) if x.sum() >= 0 else x, "nothing": None}


def get_inputs():
    return [torch.randint(1000, (8,))]
"""


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes modèles")
    (folder / "größen.py").write_text("WIDTH = 32\n")
    (folder / "unused.py").write_text("")
    (folder / "le modèle.py").write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    return folder / "le modèle.py"


@pytest.fixture(scope="module")
def profile(model_path, tmp_path_factory):
    return profile_model(model_path, tmp_path_factory.mktemp("out") / "problems", Progress())


def test_equal_layers_are_one_hotspot_with_its_cost_and_source(profile):
    (layer,) = [hotspot for hotspot in profile.hotspots if hotspot.name == "addmm_relu"]
    assert layer.calls == len(layer.occurrences) == 3
    assert layer.flops == 2 * 8 * 32 * 32
    assert layer.bytes == 4 * (32 * 32 + 32 + 2 * 8 * 32)
    assert layer.source_lines == ("le modèle.py:16: x = layer(x).relu()",)
    assert layer.problem.path.is_file()
    assert layer.problem.working_set_bytes == 4 * (8 * 32 + 3 * (32 * 32 + 32))


def test_an_embedding_reads_only_its_rows(profile):
    (embedding,) = [hotspot for hotspot in profile.hotspots if hotspot.name == "embedding"]
    assert embedding.bytes == 8 * 8 + 2 * 4 * 8 * 32


def test_hotspots_of_all_graphs_are_ranked_and_share_the_model_s_time(profile):
    assert len(profile.graphs) == 2
    assert "cumsum" in [hotspot.name for hotspot in profile.hotspots]
    assert 0 < sum(hotspot.share for hotspot in profile.hotspots if hotspot.grain == "fine") <= 1 + 1e-9
    gains = [hotspot.amdahl_speedup for hotspot in profile.hotspots]
    assert gains == sorted(gains, reverse=True)
    assert Profile.model_validate_json(profile.model_dump_json()) == profile


def test_identity_follows_imported_files_and_weights(model_path, profile):
    assert set(profile.identity.sources) == {"le modèle.py", "größen.py"}
    assert identify(model_path) == (profile.identity, profile.hardware)
    (model_path.parent / "größen.py").write_text("WIDTH = 160\n")
    changed, _ = identify(model_path)
    assert changed.weights != profile.identity.weights
    assert changed.sources["größen.py"] != profile.identity.sources["größen.py"]


def test_attention_with_grouped_keys_counts_every_query_head():
    def function(_, q, kv):
        return torch.nn.functional.scaled_dot_product_attention(q, kv, kv, enable_gqa=True)

    (graph,), _ = capture_module(Function(function), torch.randn(1, 4, 5, 8), torch.randn(1, 2, 7, 8))
    assert sum(region_cost(region).flops for region in cut_regions(graph)) == 2 * 2 * 4 * 5 * 7 * 8


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_weights_that_fit_bfloat16_are_named_and_lower_the_floor(saved_as, tmp_path):
    model = Function(lambda self, x: self.linear(x)).to(saved_as).float()
    (graph,), _ = capture_module(model, torch.randn(2, 4))
    (region,) = cut_regions(graph)
    assert region_cost(region).weight_bytes == 16 * saved_as.itemsize + 4 * 4
    source = write_problems([region], tmp_path, 0)[region.id].path.read_text()
    assert ("FITS_BFLOAT16 = ['w1']" in source) == (saved_as == torch.bfloat16)


def test_redrawn_weights_fit_bfloat16_in_part_if_the_real_ones_do():
    other = Example(torch.randn(64, 64).bfloat16().float()).as_other_weight(torch.Generator())
    assert fits_bfloat16(other[:32]) and fits_bfloat16(other[:, :32]) and not fits_bfloat16(other[32:, 32:])


def test_weights_come_from_memory_once_the_model_outgrows_the_cache():
    ceilings = Ceilings(flops_per_s=1000, memory_bytes_per_s=10, cache_bytes_per_s=100)
    cost = Cost(flops=3000, weight_bytes=100, activation_bytes=100)
    assert roofline(cost, ceilings, working_set=400, cache=500) == (3000, "compute")
    assert roofline(cost, ceilings, working_set=600, cache=500) == (11000, "memory")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def broken(:\n", "syntax error"),
        ("import a_package_that_is_missing\n", "a_package_that_is_missing"),
        ("from torch.nn import ReLU as Model\n", "get_inputs"),
        ("from torch.nn import ReLU as Model\ndef get_inputs(): return ['text']\n", "calling the model"),
    ],
)
def test_a_bad_model_file_is_told_by_its_cause(source, cause, tmp_path):
    (tmp_path / "model.py").write_text(source)
    with pytest.raises(SetupError, match=cause):
        Profiler().load(tmp_path / "model.py", Placement())


def test_a_file_that_ends_the_process_at_import_is_a_setup_error(tmp_path):
    (tmp_path / "model.py").write_text("import os\nos._exit(7)\n")
    with pytest.raises(SetupError, match="exited with code 7"):
        profile_model(tmp_path / "model.py", tmp_path, Progress())


def test_the_caller_s_side_imports_no_torch():
    script = "import sys, autokernel.profiling.profile; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
