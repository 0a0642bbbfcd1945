"""What people do with a model, done to one whose kernel is native and packs its weight."""

import copy
import functools
import gc
import importlib
import importlib.util
import io
import json
import pickle
import shutil
import subprocess
import sys
import uuid
import weakref

import pytest
import torch
from cuda_emulator import needs_nvcc
from patch_fixtures import HARDWARE, traced_graphs, whole_folder, write_model
from torch.testing import assert_close

from autokernel.capture.model_file import ModelFile
from autokernel.patch.edit import edited_source
from autokernel.patch.folder import write_folder
from autokernel.sandbox.level import containment

pytestmark = pytest.mark.filterwarnings("ignore:.*runs the original code")

IDS = torch.tensor([3, 1, 4])
LIBRARY = "def finish(x):\n    return x.relu()\n"
# Its input is of integers, so a call looks the same whatever the weights are cast to.
MODEL = """\
import torch

import {library} as library


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8, bias=False)

    def forward(self, ids):
        return library.finish(self.layer(self.table(ids)))


def get_inputs():
    return [torch.tensor([3, 1, 4])]
"""
KERNEL = '''\
from ..runtime import Buffer, Kernel, Library, Program, ProgramModule

SOURCE = """
#include "ak/step.h"
AK_STEP(product) {
  for (int out = step.thread; out < 24; out += step.threads) {
    float sum = 0;
    for (int k = 0; k < 8; ++k)
      sum += step.buffer<float>(0)[out / 8 * 8 + k] * step.buffer<float>(1)[k * 8 + out % 8];
    step.buffer<float>(2)[out] = sum > 0 ? sum : 0;
  }
}
"""


class ModelNew(ProgramModule):
    program = Program(
        inputs=["x"],
        weights=["w0"],
        outputs=["out"],
        prepare=[Library(lambda w: w.T.clone(), ["w0"], ["packed"])],
        steps=[Kernel("product", ["x", "packed"], ["out"])],
        buffers={"x": Buffer((3, 8)), "out": Buffer((3, 8)), "packed": Buffer((8, 8))},
        source=SOURCE,
    )
'''
GRAPH = """\
import torch

from .kernels import product
from .runtime import Call, Library, Program
from .runtime.graph import GraphProgram, through_inductor


def look_up(table, ids):
    return torch.embedding(table, ids)


def load():
    steps = [Library(look_up, ["table", "ids"], ["x"]), Call(product.ModelNew, ["x"], ["weight"], ["out"])]
    program = Program(["ids"], ["out"], steps, ["table", "weight"])
    return GraphProgram(program, {arguments}, [], ["out"])
"""


class Project:
    """A patched model file, its kernel folder and a library that it uses. No two share a module's name."""

    def __init__(self, root, graph=GRAPH):
        self.root, self.name = root, f"model_{uuid.uuid4().hex}"
        write_model(root, LIBRARY, f"{self.name}_library.py")
        self.path = write_model(root, MODEL.format(library=f"{self.name}_library"), f"{self.name}.py")
        importlib.invalidate_caches()
        self.plain = ModelFile(self.path).build()
        [(fingerprint, code)] = traced_graphs(self.plain, IDS).items()
        words = {"table": "_table_", "weight": "_layer_", "ids": "_args_"}
        arguments = sorted(words, key=lambda name: code.index(words[name]))
        kernels = {"kernels/__init__.py": "", "kernels/product.py": KERNEL}
        kernels[f"graph_{fingerprint}.py"] = graph.format(arguments=arguments)
        write_folder(whole_folder(self.path, kernels), root / f"{self.name}_kernels")
        self.path.write_bytes(edited_source(self.path))

    def build(self):
        model = importlib.import_module(self.name).Model().eval()
        model.load_state_dict(self.plain.state_dict())
        return model

    def stats(self):
        return sys.modules[f"{self.name}_kernels"].stats()

    def agree(self, model):
        assert_close(model(IDS), self.plain(IDS))

    def save(self, model):
        (self.root / "saved.pickle").write_bytes(pickle.dumps((model, IDS, self.plain(IDS))))

    def consume(self, *walls):
        command = [*walls, sys.executable, "-P", importlib.util.find_spec("patch_consumer").origin, self.root]
        run = subprocess.run(command, cwd="/", capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "un dossier é")
    with torch.no_grad():
        yield Project(tmp_path / "un dossier é")


def build_ahead(root, package, *flags, code=0):
    script = "import runpy, sys; sys.modules['autokernel'] = None; runpy._run_module_as_main(sys.argv.pop(1))"
    command = [sys.executable, "-c", script, f"{package}.build", *flags]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert run.returncode == code, run.stderr
    return run.stdout + run.stderr


def saved_and_loaded(model):
    torch.save(model, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_duplicate_is_fast_and_has_weights_of_its_own(project, duplicate):
    model = project.build()
    before, twin = model(IDS), duplicate(model)
    for each in (twin, project.plain):
        each.layer.weight.neg_()
    project.agree(twin)
    assert torch.equal(model(IDS), before)
    assert project.stats() == {"hits": 3, "misses": {}}


def test_a_pickle_loads_without_the_folder_and_says_so(project, monkeypatch):
    model = project.build()
    # As Accelerate does: the instance has a forward of its own under the gate.
    model.forward = functools.partial(type(model).forward, model)
    saved = pickle.dumps(sys.modules[f"{project.name}_kernels"].apply(model))
    monkeypatch.delitem(sys.modules, f"{project.name}_kernels")
    shutil.rmtree(project.root / f"{project.name}_kernels")
    with pytest.warns(UserWarning, match="cannot be imported"):
        loaded = pickle.loads(saved)
    assert loaded.forward.args == (loaded,)
    project.agree(loaded)


def test_casting_falls_back_and_casting_back_does_not(project):
    model = project.build()
    # Dynamo takes short cuts once its guards have passed.
    for dtype in (*[torch.float32] * 3, torch.float64, torch.bfloat16, torch.float32):
        project.plain.to(dtype)
        project.agree(model.to(dtype))
    project.agree(model.to("cpu").share_memory())
    assert project.stats() == {"hits": 5, "misses": {"graph": 2}}
    assert model.to("meta")(IDS.to("meta")).shape == (3, 8)


def test_a_weight_that_is_laid_out_anew_in_place_is_noticed(project):
    model = project.build()
    for _ in range(3):
        project.agree(model)
    for each in (model, project.plain):
        each.layer.weight.data = each.layer.weight.data.T
    project.agree(model)


def test_a_freed_model_frees_its_weights(project):
    project.agree(model := project.build())
    weight, folder = weakref.ref(model.layer.weight), sys.modules[f"{project.name}_kernels"]
    assert folder.extra_memory()["prepared_weights"] > 0
    del model
    gc.collect()
    assert weight() is None and folder.extra_memory()["prepared_weights"] == 0


def test_torch_compile_and_export_get_the_original_code(project):
    model = project.build()
    with pytest.warns(UserWarning, match="under torch.compile"):
        project.agree(torch.compile(model, backend="eager", fullgraph=True))
    outer = torch.nn.Sequential(model)
    with model.layer.register_forward_hook(lambda *_: torch._dynamo.graph_break()):
        project.agree(torch.compile(outer, backend="eager"))
    project.agree(torch.compile(model.forward, backend="eager"))
    for strict in (False, True):
        project.agree(torch.export.export(model, (IDS,), strict=strict).module())
    assert project.stats()["hits"] == 0
    project.agree(model)
    assert project.stats()["hits"] == 1


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.change = base, torch.nn.Parameter(torch.ones(8, 1) @ torch.ones(1, 8))

    def forward(self, x):
        return self.base(x) + x @ self.change.T


def wrap_the_layer(model):
    model.layer = Adapted(model.layer).eval()


def take_over_forward(model):
    base = model.layer.forward
    model.layer.forward = lambda x: base(x) + x.sum(-1, keepdim=True)


def parametrize(model):
    change = torch.nn.Hardtanh(-0.1, 0.1).eval()
    torch.nn.utils.parametrize.register_parametrization(model.layer, "weight", change)
    model.eval()


@pytest.mark.parametrize("adapt", [wrap_the_layer, take_over_forward, parametrize])
def test_an_added_adapter_falls_back_and_says_so(project, adapt):
    model = project.build()
    before = model(IDS)
    adapt(model), adapt(project.plain)
    with pytest.warns(UserWarning, match="adapters"):
        project.agree(model)
    assert not torch.allclose(model(IDS), before)
    assert project.stats() == {"hits": 1, "misses": {"graph": 2}}


def test_a_merged_adapter_uses_the_kernels(project):
    project.agree(model := project.build())
    for each in (model, project.plain):
        each.layer.weight.data += torch.ones(8, 1) @ torch.linspace(1, 2, 8)[None]
    project.agree(model)
    assert project.stats() == {"hits": 2, "misses": {}}


def test_an_upgraded_library_falls_back_and_says_so(project):
    project.agree(model := project.build())
    library = sys.modules[f"{project.name}_library"]
    write_model(project.root, LIBRARY.replace("relu()", "sigmoid()"), f"{project.name}_library.py")
    importlib.reload(library)
    with pytest.warns(UserWarning, match="library"):
        project.agree(model)
    assert project.stats() == {"hits": 1, "misses": {"graph": 1}}


@pytest.mark.parametrize(("owner", "name"), [(torch._C, "_is_any_autocast_enabled"), (torch, "compile")])
def test_a_torch_that_lacks_something_falls_back_and_says_so(project, monkeypatch, owner, name):
    model = project.build()
    monkeypatch.delattr(owner, name)
    with pytest.warns(UserWarning, match=name):
        project.agree(model)
    assert project.stats() == {"hits": 0, "misses": {"torch": 1}}


def test_a_folder_that_does_not_import_falls_back_and_says_so(project, monkeypatch):
    monkeypatch.delattr(torch.utils.hooks, "RemovableHandle")
    with pytest.warns(UserWarning, match="RemovableHandle"):
        project.agree(project.build())


def test_kernels_that_fail_at_once_fall_back_but_bad_inputs_do_not_end_them(project):
    model = project.build()
    with pytest.raises(IndexError):
        model(IDS + 99)
    project.agree(model)
    assert project.stats() == {"hits": 1, "misses": {}}
    other = Project(project.root, GRAPH.replace("torch.embedding", "torch.ops.aten.removed"))
    with pytest.warns(UserWarning, match="removed"):
        other.agree(other.build())
    assert other.stats() == {"hits": 0, "misses": {"build": 1}}


@pytest.mark.skipif(containment().level != "bubblewrap", reason="needs bubblewrap")
def test_a_folder_built_ahead_runs_with_no_compiler_no_root_and_a_read_only_disk(project, tmp_path):
    project = Project(project.root, GRAPH.replace("def look_up", "@through_inductor\ndef look_up"))
    project.save(project.build())
    (tmp_path / "cpuinfo").write_text("flags : of another processor\n")
    walls = ["bwrap", "--unshare-all", "--uid", "54321", "--gid", "54321", "--cap-drop", "ALL", "--clearenv"]
    walls += ["--ro-bind", "/", "/", "--dev", "/dev", "--remount-ro", "/dev", "--setenv", "PATH", "/nowhere"]
    walls += ["--ro-bind", tmp_path / "cpuinfo", "/proc/cpuinfo"]
    told = build_ahead(project.root, f"{project.name}_kernels")
    assert "Built 2 libraries" in told and "Inductor" in told
    report = project.consume(*walls)
    [warning] = report.pop("warnings")
    assert "look_up runs without Inductor" in warning
    assert report == {"root": False, "compiler": False, "writes": False, "stats": {"hits": 1, "misses": {}}}


@needs_nvcc
def test_cuda_builds_ahead_with_no_gpu_and_what_cannot_is_named(project, monkeypatch):
    source = 'extern "C" __global__ void fill(float* out) { *out = 1; }'
    declared = KERNEL.replace("source=SOURCE", f"cuda_source={source!r}")
    kernels = {"kernels/__init__.py": "", "kernels/fill.py": declared, "kernels/other.py": "import triton\n"}
    hardware, name = HARDWARE.model_copy(update={"target": "sm_90"}), f"gpu_{project.name}"
    write_folder(whole_folder(project.path, kernels, hardware), project.root / name)
    assert "Not built: other.py" in build_ahead(project.root, name, code=1)
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    importlib.invalidate_caches()
    cuda_build = importlib.import_module(f"{name}.runtime.cuda_build")
    assert "fill" in cuda_build.build_cuda(source, "sm_90").kernels
    with pytest.raises(cuda_build.BuildError, match="no nvcc"):
        cuda_build.build_cuda(source, "sm_80")
