"""--region and --start-from: one function, or the whole model, as the only problem."""

import copy
import itertools
import sys
import threading

import made_up
import pytest
import torch

from autokernel.capture.model_file import ModelFile
from autokernel.core.errors import SetupError
from autokernel.core.profile import Placement
from autokernel.harness.evaluate import Harness
from autokernel.patch.folder import folder_files
from autokernel.patch.kernel_files import substitute_files
from autokernel.patch.mirror import write_patched_copy
from autokernel.profiling import measure, profiler
from autokernel.profiling.region import RegionProfiler

_numbers = itertools.count()

OPERATORS = '''\
import math
import os

import torch
from torch.nn.functional import softplus as soft

from .helpers import step as advance

DECAY = 1 / math.sqrt(4)
UNUSED = os.sep


@torch.no_grad()
def scan(x, gate=None, *, gain=1.0):
    """A running sum that forgets."""
    state, rows = torch.zeros_like(x[0]), []
    for row in x:
        state = advance(state * DECAY, row)
        rows.append(state * gain)
    return torch.stack(rows)


def takes_a_list(rows):
    return soft(rows[0])


def never_called(x):
    return x
'''
MODEL = """\
import torch
from PACKAGE.operators import scan, takes_a_list


def square(x):
    return x * x


class Model(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift, self.weight = shift, torch.nn.Parameter(torch.randn(16))

    def forward(self, x):
        takes_a_list([x])
        return square(scan(scan(x * self.weight, gain=2.0), gain=2.0)) + scan(x[:2]).sum() + self.shift


def get_inputs():
    return [torch.randn(5, 16)]


def get_init_inputs():
    return [3]
"""
SCAN_KERNEL = '''\
from autokernel.runtime import Buffer, Kernel, Program, ProgramModule

SOURCE = """
#include "ak/step.h"
AK_STEP(scan) {
  const float* x = step.buffer<float>(0);
  float* y = step.buffer<float>(1);
  ak::for_each<ak::even>(step, 16, [&](ak::Index column) {
    float state = 0;
    for (int row = 0; row < 5; ++row) y[row * 16 + column] = 2 * (state = state / 2 + x[row * 16 + column]);
  });
}
"""


class ModelNew(ProgramModule):
    program = Program(
        inputs=["x"],
        outputs=["y"],
        steps=[Kernel("scan", reads=["x"], writes=["y"])],
        buffers={"x": Buffer((5, 16)), "y": Buffer((5, 16))},
        source=SOURCE,
    )
'''
# Tells itself apart by its result, and keeps what it made of its weight.
STAND_IN = """\
import torch


class ModelNew(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift, self.weight, self.total = shift, torch.nn.Parameter(torch.empty(16)), None

    def forward(self, x):
        self.total = self.total or self.weight.sum().item()
        return self.total + self.shift
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    package = f"layers{next(_numbers)}"
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("")
    (tmp_path / package / "helpers.py").write_text("def step(state, row):\n    return state + row\n")
    (tmp_path / package / "operators.py").write_text(OPERATORS, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "model.py").write_text(MODEL.replace("PACKAGE", package))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(measure, "_SECONDS", 0.01)
    monkeypatch.setattr(profiler, "measure_ceilings", lambda *_: made_up.profile().ceilings)
    return tmp_path / "model.py", f"{package}.operators"


def profiled(model_path, region):
    worker, folder = RegionProfiler(), model_path.with_name("problems")
    folder.mkdir()
    worker.load(model_path, Placement())
    worker.choose(region)
    return worker.profile(folder)


def patched(model_path, profile, sources, root):
    files = folder_files(model_path, profile, substitute_files(profile, sources))
    root.mkdir()
    file = ModelFile(write_patched_copy(model_path, files, root), keep_patch=True)
    return file, file.build()


def test_a_function_is_a_problem_for_each_kind_of_call(project):
    model_path, module = project
    twice, once = sorted(profiled(model_path, f"{module}:scan").hotspots, key=lambda each: -each.calls)
    assert (twice.calls, twice.shapes, once.calls, once.shapes) == (
        2,
        ("float32[5, 16]",),
        1,
        ("float32[2, 16]",),
    )
    source = twice.problem.path.read_text()
    assert "A running sum that forgets." in source and "scan(x=x, gate=None, gain=2.0)" in source
    assert not any(word in source for word in ("UNUSED", "never_called", "layers", "soft"))
    harness = Harness(None)
    assert harness.evaluate(twice.problem, SCAN_KERNEL, timed=False).accepted
    assert harness.evaluate(twice.problem, SCAN_KERNEL.replace("/ 2", "/ 3"), timed=False).rejected


@torch.no_grad()
def test_the_patch_replaces_the_function_in_one_instance_only(project, tmp_path_factory, monkeypatch):
    model_path, module = project
    profile = profiled(model_path, f"{module}:scan")
    hotspot = max(profile.hotspots, key=lambda each: each.calls)
    root = tmp_path_factory.mktemp("patched") / "root"
    file, model = patched(model_path, profile, {hotspot.id: SCAN_KERNEL}, root)
    plain, [x] = ModelFile(model_path).build(), file.inputs()
    monkeypatch.setenv("AUTOKERNEL_STRICT", "1")

    def stacks(call):
        with torch.profiler.profile() as seen:
            call(x)
        return sum(event.name == "aten::stack" for event in seen.events())

    torch.testing.assert_close(model(x), plain(x))
    assert (stacks(model), stacks(copy.deepcopy(model)), stacks(plain)) == (1, 1, 3)

    monkeypatch.setattr(sys.modules[module], "DECAY", 0.25)
    with pytest.raises(RuntimeError, match="has changed"):
        file.build()(x)


def test_other_threads_run_the_original_meanwhile(project):
    from autokernel.runtime.interception import interception_of

    file = ModelFile(project[0])
    square, results = file.module.square, []
    code = square.__code__
    with interception_of(square).by(lambda arguments: -arguments["x"]):
        other = threading.Thread(target=lambda: results.append(square(3)))
        other.start()
        other.join()
        results.append(square(x=3))
    assert results == [9, -3] and square.__code__ is code


@torch.no_grad()
def test_the_whole_model_follows_its_weights_and_refuses_other_settings(project, tmp_path_factory):
    model_path, _ = project
    profile = profiled(model_path, "Model")
    [hotspot] = profile.hotspots
    assert hotspot.problem.path.read_bytes() == model_path.read_bytes()
    file, model = patched(
        model_path, profile, {hotspot.id: STAND_IN}, tmp_path_factory.mktemp("patched") / "root"
    )
    [x] = file.inputs()
    assert model(x) == pytest.approx(model.weight.sum().item() + 3)
    model.weight.fill_(2)
    assert model(x) == 35
    with pytest.warns(UserWarning, match="no kernel was verified"):
        assert file.module.Model(4).eval()(x).shape == (5, 16)


def test_a_function_of_the_model_file_is_found(project):
    [hotspot] = profiled(project[0], "model:square").hotspots
    assert "def square(x)" in hotspot.problem.path.read_text()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("MODULE:absent", "does not define absent"),
        ("no_such_module:scan", "no module no_such_module"),
        ("MODULE:DECAY", "not a plain Python function"),
        ("MODULE:never_called", "does not call"),
        ("MODULE:takes_a_list", "rows of takes_a_list is a list"),
    ],
)
def test_a_region_that_cannot_work_is_named(project, name, cause):
    with pytest.raises(SetupError, match=cause):
        profiled(project[0], name.replace("MODULE", project[1]))


def test_attention_on_the_cpu_counts_as_arithmetic(project):
    model_path, _ = project
    model_path.write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, q): return torch.nn.functional.scaled_dot_product_attention(q, q, q)\n"
        "def get_inputs(): return [torch.randn(1, 2, 16, 8)]\n"
    )
    [hotspot] = profiled(model_path, "Model").hotspots
    assert hotspot.flops == 2 * 2 * (2 * 16 * 16 * 8)
