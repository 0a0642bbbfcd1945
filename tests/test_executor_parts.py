"""What the executors are made of, as far as it needs neither a cluster nor a GPU."""

import subprocess
import threading
from contextlib import closing
from pathlib import Path

import made_up
import pytest

from autokernel.bench import slots
from autokernel.bench.families import write_family
from autokernel.core.evaluation import Evaluation
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.core.settings import Settings
from autokernel.executor import local
from autokernel.executor.building import build_ahead, lent_to_cache, native_source
from autokernel.executor.interface import Destination
from autokernel.executor.mirror import Mirror
from autokernel.executor.model_files import model_files
from autokernel.runtime.build import cache_folder
from autokernel.sandbox.level import Containment
from autokernel.sandbox.worker import Worker

H100, A100 = (
    made_up.HARDWARE.model_copy(update={"device": "cuda", "name": name}) for name in ("H100", "A100")
)


def gpu_executor(monkeypatch, evaluate, *gpus, free_gib=80):
    monkeypatch.setattr(local, "inventory", lambda environment: [made_up.HARDWARE, *gpus])
    monkeypatch.setattr(local, "has_gpu", lambda: True)
    monkeypatch.setattr(local, "free_gpu_bytes", lambda environment: free_gib << 30)
    monkeypatch.setattr(local.Slot, "evaluate", evaluate)
    executor = local.LocalExecutor(Progress())
    executor.aim(Destination("cuda"))
    return closing(executor)


def problem_named(name):
    return Problem(folder=Path(), file=name)


def test_each_visible_gpu_like_the_first_has_slots_of_its_own(monkeypatch):
    together = threading.Barrier(4, timeout=60)

    def evaluate(slot, problem, source):
        together.wait()
        return Evaluation(stage=None, reason=slot.environment["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2, 7")
    monkeypatch.setenv("AUTOKERNEL_SLOTS_PER_GPU", "2")
    with gpu_executor(monkeypatch, evaluate, H100, A100, H100) as executor:
        futures = [executor.evaluate(problem_named("a"), "") for _ in range(4)]
        assert sorted(future.result().reason for future in futures) == ["5", "5", "7", "7"]
        assert (executor.slots, executor.shares_processor) == (4, False)


def test_a_small_gpu_has_one_slot(monkeypatch):
    with gpu_executor(monkeypatch, None, H100, free_gib=6) as executor:
        assert executor.slots == 1


def test_a_problem_returns_to_the_slot_that_knows_it(monkeypatch):
    monkeypatch.setenv("AUTOKERNEL_SLOTS_PER_GPU", "3")
    with gpu_executor(
        monkeypatch, lambda slot, *_: Evaluation(stage=None, reason=str(id(slot))), H100
    ) as pool:
        a, b, again = (pool.evaluate(problem_named(name), "").result().reason for name in "aba")
    assert a == again != b


def test_a_lack_of_memory_counts_only_if_it_happens_alone(monkeypatch):
    rested = []

    def evaluate(slot, problem, source):
        return Evaluation(stage=None, reason="fits" if len(rested) == 2 else "CUDA out of memory")

    monkeypatch.setenv("AUTOKERNEL_SLOTS_PER_GPU", "2")
    monkeypatch.setattr(local.Slot, "rest", lambda slot: rested.append(slot))
    with gpu_executor(monkeypatch, evaluate, H100) as executor:
        assert executor.evaluate(problem_named("a"), "").result().reason == "fits"


def test_only_like_nodes_share_a_kind_and_the_sessions_hardware_is_preferred():
    pytest.importorskip("ray")
    from autokernel.executor.cluster import Node, commonest_kind
    from autokernel.executor.node import Survey

    def node(cpus, *gpus):
        return Node(
            "", cpus, len(gpus), Survey(made_up.HARDWARE, list(gpus), Containment("bubblewrap"), True)
        )

    nodes = [node(8), node(10, *[H100] * 4), node(4, A100), node(8, H100, A100)]
    assert [bool(each.kind("cuda")) for each in nodes] == [False, True, True, False]
    assert commonest_kind(nodes, "cuda", None) == (H100, 2)
    assert commonest_kind(nodes, "cuda", A100) == (A100, 2)
    assert commonest_kind(nodes, "cpu", None) == (made_up.HARDWARE, 8)
    assert commonest_kind(nodes[:1], "cuda", None) is None


def test_a_models_files_are_those_that_it_reaches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERVICE_TOKEN", "a-long-and-secret-token")
    reached = {
        "models/model.py": "import net.blocks\nfrom helper import x\nload('weights', 'deploy.pem', '..')",
        "models/helper.py": "import_module('plugin'); open('config.json'); import private",
        "models/plugin.py": "def broken(:",
        "models/config.json": "{}",
        "models/weights/part 1.bin": "",
        "net/__init__.py": "",
        "net/blocks.py": "",
    }
    keys = {"models/deploy.pem": "", "models/private.py": "KEY = 'a-long-and-secret-token'"}
    others = dict.fromkeys(["models/other.py", "models/notes.txt", "models/weights/.env", "net/data.bin"], "")
    for name, text in (reached | keys | others).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert model_files(tmp_path / "models/model.py") == tuple(
        {tmp_path / n for n in f} for f in (reached, keys)
    )


def test_a_mirror_moves_paths_in_and_out_of_records():
    mirror, profile = (
        Mirror(Path("/node/root")),
        made_up.profile(made_up.hotspot("a", folder=Path("/session"))),
    )
    inside = mirror.inward({"profile": profile, "aim": Destination(), "relative": Path("a")})
    assert inside["profile"].hotspots[0].problem.path == Path("/node/root/session/a.py")
    assert mirror.outward(inside) == {"profile": profile, "aim": Destination(), "relative": Path("a")}
    assert mirror.outward(("in /node/root/model.py:3",)) == ("in /model.py:3",)


@pytest.mark.parametrize("gpu", [None, "sm_90"])
def test_what_is_built_ahead_needs_no_compiler_and_is_not_kept(tmp_path, monkeypatch, gpu):
    if gpu and subprocess.run("command -v nvcc", shell=True, capture_output=True).returncode:
        pytest.skip("needs nvcc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    text = f'extern "C" {"__global__" if gpu else ""} void nothing() {{}}'
    source = native_source(f"S = {text!r}\nProgram({'cuda_' if gpu else ''}source=S)", gpu)
    files = build_ahead(source, gpu)
    assert source == text and files and not build_ahead("does not compile", gpu)
    with (
        lent_to_cache(files | {"../outside": b""}),
        Worker("autokernel.executor.building:Builder", contained=True) as builder,
    ):
        assert builder.call("build", source, gpu, timeout_s=300) == {}
    assert not list(cache_folder().iterdir()) and not cache_folder().with_name("outside").exists()


def test_the_run_loop_fills_simulated_devices(tmp_path, monkeypatch):
    """No evaluation ends until all the slots are taken."""
    full, sleep = threading.Barrier(4, timeout=120), slots.SleepingDevices._sleep
    monkeypatch.setattr(slots.SleepingDevices, "_sleep", lambda *given: (full.wait(), sleep(*given))[1])
    monkeypatch.setattr(slots, "Budget", lambda minutes, budget=slots.Budget: budget(candidates=8))
    problem = Problem(folder=tmp_path, file=write_family(tmp_path, "matmul").name)
    profile = made_up.profile(made_up.hotspot("a").model_copy(update={"problem": problem}))
    row = slots.occupy(
        Settings(model_path=problem.path), profile, slots.Load(4, 0.01, 1000), tmp_path / "session"
    )
    assert row.candidates == 8 and row.busy == pytest.approx(8 * 0.01 / (4 * 1000))
