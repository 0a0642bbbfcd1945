import subprocess

import pytest
import torch
from patch_fixtures import MODEL, kernel_files, profile_of, whole_folder, write_model

from autokernel.capture.model_file import ModelFile
from autokernel.core.errors import SetupError
from autokernel.core.progress import Progress
from autokernel.harness import baselines
from autokernel.harness.patched_model import PatchedModel
from autokernel.harness.race import summarise
from autokernel.patch.diff import make_patch
from autokernel.patch.folder import write_folder
from autokernel.patch.mirror import write_patched_copy
from autokernel.pipeline.verify import Trials, judge_kernels, verify
from autokernel.sandbox.level import containment

pytestmark = pytest.mark.filterwarnings("ignore:.*runs the original code")

WITH_NEIGHBOURS = MODEL.replace(
    "import torch\n",
    "import pathlib\nimport torch\nfrom layer_sizes import WIDTH\n"
    "assert (pathlib.Path(__file__).resolve().parent.parent / 'data.txt').read_text() == str(WIDTH)\n",
).replace("        return torch.tanh", "        x = x + 1\n        print(end='')\n        return torch.tanh")


def check(tmp_path, path, kernels):
    judge = PatchedModel()
    judge.load(write_patched_copy(path, whole_folder(path, kernels), tmp_path / "copy"))
    return judge.check()


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("out * 1.001", "draw 0 of get_inputs(): result differs"),
        ("vars(run).setdefault('first', out)", "draw 1 of get_inputs(): result differs"),
        ("vars(run).setdefault('reused', out).copy_(out)", "draw 0 of get_inputs(): result differs"),
        ("[max(args, key=lambda a: a.shape == (3, 8)).zero_(), out][1]", "inputs[0] differs"),
        ("out.no_such_method()", "no_such_method"),
    ],
)
def test_wrong_kernels_are_rejected(tmp_path, result, reason):
    path = write_model(tmp_path / "user")
    assert reason in check(tmp_path, path, kernel_files(path, result))


def test_a_patch_whose_kernels_never_run_is_rejected(tmp_path):
    path = write_model(tmp_path / "user")
    assert "no kernel ran" in check(tmp_path, path, {"graph_0123.py": "def load(): ...\n"})


@pytest.mark.parametrize("how", ["patched", "applied by hand"])
def test_an_older_patch_is_neither_the_reference_nor_a_baseline(tmp_path, how):
    path = write_model(tmp_path / "user")
    right, spoilt = kernel_files(path), whole_folder(path, kernel_files(path, "out + 1"))
    if how == "patched":
        subprocess.run(["git", "apply", "-"], input=make_patch(path, spoilt), cwd=path.parent, check=True)
    else:
        write_folder(spoilt, path.with_name("older_kernels"))
        factory = "import older_kernels\ndef Model():\n    return older_kernels.apply(Net())\n"
        path.write_text(MODEL.replace("class Model", "class Net") + factory)
    assert "forward" in vars(ModelFile(path, keep_patch=True).build())
    assert "forward" not in vars(ModelFile(path).build())
    judge = PatchedModel()
    judge.load(write_patched_copy(path, whole_folder(path, right), tmp_path / "copy"))
    assert judge.check() is None
    assert "forward" not in vars(judge._contenders["eager"])


def test_a_model_with_state_and_a_lock_is_accepted(tmp_path):
    state = ".eval(); self.register_buffer('n', torch.zeros(())); self.lock = threading.Lock()"
    source = "import threading\n" + MODEL.replace(".eval()", state).replace("* scale", "* self.n.add_(1)")
    path = write_model(tmp_path / "user", source)
    assert check(tmp_path, path, kernel_files(path)) is None


def test_beating_eager_alone_is_no_win():
    assert not summarise({"eager": [9.0] * 9, "patched": [2.0] * 9}, {"torch.compile": "failed"}).won


def test_the_speedup_is_over_the_fastest_baseline():
    samples = {"eager": [9.0] * 9, "slow": [12.0] * 9, "fast": [4.0] * 8 + [99.0], "patched": [2.0] * 9}
    race = summarise(samples, {})
    assert (race.best_baseline, race.compile_ms, race.speedup) == ("fast", 4, 2)
    del samples["fast"]
    race = summarise(samples, {})
    assert (race.best_baseline, race.compile_ms, race.speedup) == ("eager", 12, 4.5)


def test_a_baseline_that_would_run_eager_is_refused():
    with torch.compiler.set_stance("force_eager"), pytest.raises(SetupError, match="would run eager"):
        baselines.compile_baseline("torch.compile(model)", torch.nn.Linear(2, 2), [[torch.ones(2)]])


def test_kernels_are_judged_against_real_baselines_away_from_the_users_folder(tmp_path):
    (tmp_path / "data.txt").write_text("8")
    write_model(tmp_path / "user", "WIDTH = 8\n", "layer_sizes.py")
    path = write_model(tmp_path / "user", WITH_NEIGHBOURS)
    (plain, _), *kernels = kernel_files(path).items()
    before = sorted(tmp_path.rglob("*"))
    verdict, files = judge_kernels(path, profile_of(path), dict(kernels), Progress())
    assert verdict.accepted, verdict.reason
    assert verdict.race.skipped == {}
    assert verdict.race.samples_ms.keys() == {"patched", "eager", *baselines.BASELINES}
    assert f"plain_graphs=['{plain[6:-3]}']" in files["__init__.py"]
    assert sorted(tmp_path.rglob("*")) == before and path.read_text() == WITH_NEIGHBOURS


def test_verify_goes_on_without_baselines_that_fail_or_crash(tmp_path, monkeypatch):
    faulty = (
        "import os\nreal_compile = torch.compile\n"
        "def compile(model, **settings):\n"
        "    if 'backend' in settings:\n        return real_compile(model, **settings)\n"
        "    return os._exit(7) if settings['options'] else 1 / 0\n"
    )
    path = write_model(tmp_path)
    files = whole_folder(path)
    path.write_text(MODEL + faulty + "torch.compile = compile\n")
    subprocess.run(["git", "apply", "-"], input=make_patch(path, files), cwd=tmp_path, check=True)
    monkeypatch.setenv("AUTOKERNEL_DISABLE", "1")
    race = verify(path, Progress()).race
    failed, crashed = race.skipped.values()
    assert "ZeroDivisionError" in failed and "code 7" in crashed
    assert race.best_baseline == "eager" and race.compile_ms is None


def test_verify_refuses_a_file_that_is_not_patched(tmp_path):
    with pytest.raises(SetupError, match="not patched"):
        verify(write_model(tmp_path), Progress())


def test_kernels_in_the_whole_model_are_contained(tmp_path):
    path, written = write_model(tmp_path), tmp_path / "written"
    with Trials(path, profile_of(path)) as trials:
        trials.check(kernel_files(path, f"(open({str(written)!r}, 'w'), out)[1]"))
    assert written.exists() == (containment().level != "bubblewrap")


def test_trials_check_race_free_and_outlive_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOKERNEL_CONTAINMENT", "process")  # a file tells when a variant is freed
    path = write_model(tmp_path)
    right, wrong = kernel_files(path), kernel_files(path, "out + 1")
    freed = tmp_path / "freed"
    on_free = f"\nimport weakref\nweakref.finalize(load, open, {str(freed)!r}, 'w').atexit = False\n"
    with Trials(path, profile_of(path)) as trials:
        assert "crashed" in trials.check(kernel_files(path, "__import__('os').abort()"))
        assert "differs" in trials.check({name: text + on_free for name, text in wrong.items()})
        assert not freed.exists()
        assert trials.check(right) is None
        assert freed.exists()
        assert "no kernel ran" in trials.check({"graph_0123.py": "def load(): ...\n"})
        samples = trials.race({"kernels": right, "none": {}}, seconds=0)
    assert len(samples["kernels"]) == len(samples["none"]) > 0
