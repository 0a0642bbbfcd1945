"""The Python API. The timed race is made up here; test_patch_verify.py runs the real one."""

import subprocess
import sys
import threading

import made_up
import pytest
import torch
from manual import examples
from typer.testing import CliRunner
from world import world_fixture  # noqa: F401

import autokernel
from autokernel.capture.model_file import ModelFile
from autokernel.cli.main import app
from autokernel.core.profile import Placement
from autokernel.harness.patched_model import PatchedModel
from autokernel.patch.folder import folder_files
from autokernel.patch.kernel_files import Selection, kernel_files
from autokernel.patch.mirror import write_patched_copy
from autokernel.pipeline import api, device_jobs, live

NOTEBOOK, PYTEST = examples("python.md")
KERNELS = '''
import ctypes
import torch
from autokernel.runtime.build import build

library = ctypes.CDLL(str(build("""
extern "C" void run(float* x, float* y, int n) { for (int i = 0; i < n; ++i) y[i] = x[i] < 0 ? 0 : 2 * x[i]; }
""")))

def scaled_relu(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    library.run(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), x.numel())
    return y
'''


@pytest.fixture
def in_this_process(monkeypatch):
    def run(command, quiet):
        done = CliRunner().invoke(app, command[command.index("optimize") :], catch_exceptions=False)
        assert done.exit_code == 0, done.output

    monkeypatch.setattr(api, "_run", run)


def test_a_model_from_a_notebook_gets_real_kernels(in_this_process, tmp_path, monkeypatch):
    def assemble(path, profile, elites, progress):
        return kernel_files(profile, Selection({name: found[0].source for name, found in elites.items()}))

    def judge_kernels(path, profile, kernels, progress):
        files, judge = folder_files(path, profile, kernels), PatchedModel()
        judge.load(write_patched_copy(path, files, tmp_path / "copy"))
        assert judge.check() is None
        return made_up.raced(10), files

    monkeypatch.setattr(device_jobs, "assemble", assemble)
    monkeypatch.setattr(device_jobs, "judge_kernels", judge_kernels)
    monkeypatch.setenv("AUTOKERNEL_STRICT", "1")
    cell = {"__name__": "__main__"}
    exec(NOTEBOOK.replace("candidates=2", "candidates=1"), cell)
    model, fast, result, x = (cell[name] for name in ("model", "fast", "result", "x"))

    assert (result.won, result.speedup, result.kernels.stats()) == (True, 2, {"hits": 2, "misses": {}})
    assert model.training and "forward" not in vars(model) and not fast.training
    torch.testing.assert_close(cell["scores"], model(x, temperature=2.0))
    with torch.no_grad():
        model.layer.weight.mul_(3)
        torch.testing.assert_close(fast(x=x, temperature=2.0), model(x, temperature=2.0))

    monkeypatch.delenv("AUTOKERNEL_STRICT")
    model.layer.register_parameter("bias", None)  # as if the class on disk were not the one in memory
    lost = api.Result("", result.session, (), result.race)
    lost = api._tried_here(lost, result.kernels, model, {"x": x, "temperature": 2.0})
    assert not lost.won and lost.speedup is None and "graph differs" in lost.outcome


def test_if_nothing_wins_the_model_comes_back(world, in_this_process, capsys):
    world.verdict = made_up.raced(25)
    model = torch.nn.Linear(2, 2)
    fast, result = autokernel.optimize(model, torch.ones(2), candidates=1, memory=False, session="séance 1")
    assert fast is model and not result.won and result.speedup is None and result.race.speedup == 0.8
    assert "loses to torch.compile" in capsys.readouterr().err
    with pytest.raises(autokernel.SetupError, match="already holds a session"):
        autokernel.optimize(model, torch.ones(3), session="séance 1")


def test_a_hotspot_without_a_kernel_is_named(world, in_this_process):
    world.evaluation = made_up.REJECTED
    _, result = autokernel.optimize(torch.nn.ReLU(), torch.ones(2), candidates=1)
    assert result.race is None and result.left_to_pytorch[0].startswith("[bold]a, 30.0%")


def test_bad_input_is_named_and_leaves_no_session(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    model, locked = torch.nn.ReLU(), torch.nn.ReLU()
    locked.lock = threading.Lock()
    for subject, options, cause in [
        (model, {"search": "best"}, "^--search best is unknown"),
        (model, {"dtype": "bf16"}, "cast the model"),
        (locked, {}, "cannot be pickled"),
        (torch.relu, {}, "needs a torch.nn.Module"),
    ]:
        with pytest.raises(autokernel.SetupError, match=cause):
            autokernel.optimize(subject, torch.ones(2), **options)
    assert not list(tmp_path.glob("autokernel/sessions/*"))


def test_further_draws_have_new_values_in_the_same_form(tmp_path):
    x, mask = torch.randn(3, 4).t(), torch.tensor([1, 1, 0, 0])
    path = live.save(torch.nn.ReLU(), [x, {"again": x, "mask": mask}, "text"], tmp_path / "saved.py")
    file = ModelFile(path, Placement())
    assert torch.equal(file.inputs(0)[0], x)
    other, nested, text = file.inputs(1)
    assert not torch.equal(other, x) and other.stride() == x.stride() and nested["again"] is other
    assert torch.equal(nested["mask"], mask) and text == "text"


def test_check_is_an_assertion(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    module = {"__name__": "__main__"}
    exec(PYTEST, module)
    module["test_scaled_relu"]()
    with pytest.raises(AssertionError, match="Rejected at the smoke stage"):
        autokernel.check(torch.nn.ReLU(), module["scaled_relu"], torch.randn(8, 24))


def test_importing_the_package_imports_no_torch():
    script = "import sys, autokernel; autokernel.SetupError; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
