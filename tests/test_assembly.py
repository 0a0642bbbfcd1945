"""Generated kernels in whole models: assembled, patched into the file, and used without autokernel."""

import os
import subprocess
import sys

import pytest

from autokernel.codegen.generator import Generator
from autokernel.core.errors import UnsupportedError
from autokernel.core.measurement import Timing
from autokernel.core.progress import Progress
from autokernel.patch.diff import make_patch
from autokernel.patch.folder import folder_files
from autokernel.patch.kernel_files import Selection, kernel_files, stands_alone
from autokernel.pipeline.assemble import Elite, assemble
from autokernel.pipeline.verify import Trials
from autokernel.profiling.profile import profile_model

BLOCKS = """
import torch
from torch import nn
from torch.nn import functional as F

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 80), nn.Linear(80, 32)
        self.norm = nn.LayerNorm(32)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(self.norm(x))))
"""

# A sibling import, a print, a constant, an operator with no kernel, a branch on data, a write to a buffer,
# and results that are a view, a constant and None.
MODEL = """\
import torch
from torch import nn
from blocks import Block

print("héllo")

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(20, 32)
        self.first, self.second = Block(), Block()
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x):
        places = self.positions(torch.arange(x.shape[1]))
        hidden = self.first(x + places).cumsum(1) / 3
        if hidden.abs().mean() > 1e-3:
            hidden = self.second(hidden)
        self.total += hidden.detach().mean((0, 1))
        return {"first": hidden[:, 0], "places": places * 2, "nothing": None}

def get_inputs():
    return [torch.randn(2, 7, 32)]
"""

USER = """
import copy, runpy, sys, warnings
from concurrent.futures import ThreadPoolExecutor
sys.modules["autokernel"] = None
sys.path.insert(0, ".")
import torch
from torch.testing import assert_close

fast = runpy.run_path("mon modèle.py")["Model"]().eval()
plain = runpy.run_path("original.py")["Model"]().eval()
stats = fast.forward.kernels.stats

def agree(x):
    with torch.no_grad():
        result = fast(x)
        assert_close(result, plain(x), atol=1e-4, rtol=1e-4)
    assert_close(fast.total, plain.total, atol=1e-4, rtol=1e-4)
    return result

fast.load_state_dict(plain.state_dict())
first = agree(torch.randn(2, 7, 32))
kept = copy.deepcopy(first)
agree(torch.randn(2, 7, 32))["places"].zero_()
assert_close(first, kept, atol=0, rtol=0)

state = {name: value + 0.01 * torch.randn_like(value) for name, value in plain.state_dict().items()}
for model in (fast, plain):
    model.load_state_dict(state)
agree(torch.randn(2, 7, 32))
for model in (fast, plain):
    model.second.up.weight.data.mul_(-1)
    with torch.no_grad():
        model.positions.weight[3, 4] = 5
agree(torch.randn(2, 7, 32))
assert stats() == {"hits": 4, "misses": {}}, stats()

warnings.simplefilter("ignore")
agree(torch.randn(3, 7, 32))
x = torch.randn(2, 7, 32)
for model in (fast, plain):
    model(x)["first"].square().sum().backward()
assert_close([p.grad for p in fast.parameters()], [p.grad for p in plain.parameters()])
assert stats()["misses"] == {"inputs": 1, "gradients": 1}, stats()

inputs = torch.randn(40, 2, 7, 32)
with ThreadPoolExecutor(2) as pool:
    results = list(pool.map(torch.no_grad()(lambda x: fast(x)["first"]), inputs))
assert_close(results, [plain(x)["first"].detach() for x in inputs], atol=1e-4, rtol=1e-4)
assert stats()["hits"] == 44, stats()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("un dépôt")
    (folder / "blocks.py").write_text(BLOCKS)
    (folder / "original.py").write_text(MODEL)
    path = folder / "mon modèle.py"
    path.write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    profile = profile_model(path, tmp_path_factory.mktemp("problems"), Progress())
    sources = {}
    for hotspot in profile.hotspots:
        try:
            sources[hotspot.id] = Generator(hotspot.problem.path, "cpp").source({})
        except UnsupportedError:
            assert "cumsum" in hotspot.name
    return path, profile, sources


def fine(profile, sources):
    return {h.id: sources[h.id] for h in profile.hotspots if h.grain == "fine" and h.id in sources}


def test_the_patched_model_is_the_same_model(project):
    path, profile, sources = project
    files = folder_files(path, profile, kernel_files(profile, Selection(fine(profile, sources))))
    patch, before = make_patch(path, files), path.read_bytes()
    subprocess.run(["git", "apply"], input=patch, cwd=path.parent, check=True)
    try:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        user = subprocess.run(
            [sys.executable, "-c", USER], cwd=path.parent, env=environment, capture_output=True
        )
        assert user.returncode == 0, user.stderr.decode()
    finally:
        subprocess.run(["git", "apply", "-R"], input=patch, cwd=path.parent, check=True)
    assert path.read_bytes() == before


def test_any_selection_computes_the_model(project):
    path, profile, sources = project
    coarse = [hotspot for hotspot in profile.hotspots if hotspot.grain == "coarse" and hotspot.id in sources]
    one = next(hotspot.id for hotspot in profile.hotspots if "gelu" in hotspot.name)
    everything = kernel_files(profile, Selection(sources))
    assert any(f"kernels/{hotspot.name}_{hotspot.id}.py" in everything for hotspot in coarse)
    compiled = kernel_files(profile, Selection({one: sources[one]}, inductor=True))
    assert any("@through_inductor" in text for text in compiled.values())
    with Trials(path, profile) as trials:
        for files in (everything, kernel_files(profile, Selection({one: sources[one]})), compiled):
            assert trials.check(files) is None


def test_a_kernel_that_is_wrong_in_the_model_is_left_out(project):
    path, profile, sources = project
    wrong = next(hotspot for hotspot in profile.hotspots if "gelu" in hotspot.name)
    sources = fine(profile, sources) | {wrong.id: sources[wrong.id].replace("ak::erf", "ak::tanh")}
    timing = Timing(reference_ms=9, candidate_ms=1, speedup=9, interval=(8, 10))
    files = assemble(
        path, profile, {name: [Elite(source, timing)] for name, source in sources.items()}, Progress()
    )
    assert {name.rsplit("_", 1)[-1].removesuffix(".py") for name in files} >= sources.keys() - {wrong.id}
    assert not any(wrong.id in name for name in files)


def test_a_candidate_that_needs_more_than_torch_gets_no_place_in_a_patch():
    assert stands_alone("from autokernel.runtime import Program\nfrom autokernel.runtime.build import build")
    assert not stands_alone("import autokernel.runtime")
    assert not stands_alone("import math, numpy")
    assert not stands_alone("def f():\n    from autokernel.codegen import index")
