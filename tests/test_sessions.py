"""The commands over a real session, with stand-ins for capture, the harness, assembly and the race."""

import contextlib
import errno
import json
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter

import made_up
import pytest
from loopback_llm import LoopbackLlm, failure
from typer.testing import CliRunner

from autokernel.agents.roles import Draft
from autokernel.cli.main import app
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.profile import ModelIdentity
from autokernel.core.race import ModelVerdict
from autokernel.core.record import digest
from autokernel.executor import local
from autokernel.pipeline import device_jobs, metering, work
from autokernel.store import disk
from autokernel.store.folder import SessionFolder
from autokernel.store.log import Log


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def status(*arguments):
    return json.loads(run("status", *arguments, "--json").stdout)


class World:
    """Counts the slow work that finishes. Each kernel is faster than the one before."""

    def __init__(self, folder):
        self.model = folder / "model.py"
        self.sibling = folder / "layers.py"
        self.model.write_text("from layers import Model\n")
        self.sibling.write_text("class Model: ...\n")
        self.hardware, self.weights = made_up.HARDWARE, "first"
        self.verdict = made_up.raced(10)
        self.evaluation = None
        self.done = Counter()
        self.faults = {}

    def work(self, name):
        if fault := self.faults.pop((name, self.done[name]), None):
            raise fault
        self.done[name] += 1

    def identify(self, path, placement=None):
        sources = {file.name: digest(file.read_bytes()) for file in (self.model, self.sibling)}
        return ModelIdentity(sources=sources, weights=self.weights), self.hardware

    def profile_model(self, path, folder, progress, placement):
        self.work("profile")
        (folder / "[bold]a.py").write_text("the problem")
        hotspot = made_up.hotspot("[bold]a", folder=folder, floor_ms=0.01)
        return made_up.profile(hotspot, hardware=self.hardware, identity=self.identify(path)[0])

    def knobs(self, brief):
        return ()

    def write(self, brief, steering):
        self.work("write")
        return Draft(source=f"kernel {len(brief.tried) + 1}", choices={})

    def evaluate(self, problem, source):
        assert problem.path.read_text() == "the problem"
        self.work("evaluate")
        return self.evaluation or made_up.correct(9 / int(source.split()[-1]))

    def close(self):
        pass

    rest = close

    def assemble(self, path, profile, elites, progress):
        self.work("assemble")
        return {"kernels/a.py": elites["[bold]a"][0].source + "\n"}

    def judge_kernels(self, path, profile, kernel_files, progress):
        self.work("race")
        return self.verdict, {"__init__.py": "# the patch\n", **kernel_files}


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("profile_model", "assemble", "judge_kernels", "identify"):
        monkeypatch.setattr(device_jobs, name, getattr(world, name))
    monkeypatch.setattr(local, "Slot", lambda aim, environment: world)
    monkeypatch.setattr(work, "BuiltinCoder", lambda: world)
    monkeypatch.setattr(metering, "BACK_OFF", lambda state: 0)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return world


def start(*flags, candidates=3, code=0):
    return run("optimize", "model.py", "--session", "séance 1", "--candidates", candidates, *flags, code=code)


ALL_WORK = {"profile": 1, "write": 3, "evaluate": 3, "assemble": 1, "race": 1}


def test_a_run_reports_and_exports(world, tmp_path):
    result = start()
    assert "built-in" in result.stderr and "--llm" in result.stderr
    assert "[bold]a" in result.stdout and "2.00x" in result.stdout and "autokernel export" in result.stdout
    report = status()
    assert (report["state"], report["spent"]["candidates"], report["spent"]["dollars"]) == ("finished", 3, 0)
    assert report["result"] == {
        "eager_ms": 30,
        "compile_ms": 20,
        "optimized_ms": 10,
        "speedup": 2,
        "interval": [1.9, 2.1],
    }
    expected = {"calls": 1, "candidates": 3, "correct": 3, "cells": 1, "best_speedup": pytest.approx(10 / 3)}
    assert {key: report["hotspots"][0][key] for key in expected} == expected

    run("export", "--patch", "model.py", code=2)
    run("export", "--patch", "fast.patch")
    subprocess.run(["git", "apply", "fast.patch"], check=True)
    assert (tmp_path / "model_kernels/kernels/a.py").read_text() == "kernel 3\n"
    assert "2.00x" in run("resume").stdout
    assert "git apply -R" in run("resume", "--candidates", 1, code=2).stderr
    assert "already patched" in run("optimize", "model.py", code=2).stderr
    assert world.done == ALL_WORK


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize(
    "moment", [("profile", 0), ("write", 1), ("evaluate", 2), ("assemble", 0), ("race", 0)]
)
def test_resume_repeats_no_finished_work(world, moment, fault):
    world.faults[moment] = fault
    start(code=2 if isinstance(fault, OSError) else 130)
    stopped = status()
    assert (stopped["state"], stopped["spent"]["candidates"]) == ("stopped", world.done["evaluate"])
    run("export", "--patch", "fast.patch", code=1)
    run("resume")
    assert world.done == ALL_WORK
    assert status()["spent"]["minutes"] >= stopped["spent"]["minutes"]


def test_a_moved_session_goes_on_and_becomes_the_latest(world):
    start()
    shutil.move("séance 1", "moved")
    assert "no session" in run("status", code=2).stderr
    run("resume", "moved", "--candidates", 2)
    assert status()["spent"]["candidates"] == 5


def test_no_new_elite_means_no_new_race(world):
    start()
    world.evaluation = made_up.correct(50)
    run("resume", "--candidates", 2)
    assert (world.done["evaluate"], world.done["assemble"], world.done["race"]) == (5, 1, 1)
    assert status()["result"]["speedup"] == 2


@pytest.mark.parametrize(
    ("verdict", "words"),
    [
        (made_up.raced(25), ["torch.compile", "25 ms", "20 ms"]),
        (made_up.raced(19.5), ["not measurably faster"]),
        (ModelVerdict(accepted=False, reason="logits differ"), ["logits differ"]),
    ],
)
def test_a_later_failure_is_not_hidden(world, tmp_path, verdict, words):
    start()
    world.verdict = verdict
    run("resume", "--candidates", 1)
    told = run("export", "--patch", "fast.patch", code=1).stdout
    assert all(word in told and word in status()["outcome"] for word in words)
    assert not (tmp_path / "fast.patch").exists()


def test_export_gives_the_raced_files_while_newer_ones_await_their_race(world, tmp_path):
    start()
    world.faults["race", 1] = KeyboardInterrupt()
    run("resume", "--candidates", 1, code=130)
    run("export", "--into", "fast")
    assert (tmp_path / "fast/kernels/a.py").read_text() == "kernel 3\n"


def test_untimed_candidates_get_no_patch(world):
    world.evaluation = made_up.correct(None)
    start()
    assert "untimed" in run("export", "--patch", "fast.patch", code=1).stdout
    assert (status()["hotspots"][0]["correct"], status()["result"], world.done["assemble"]) == (3, None, 0)


def test_a_changed_model_is_refused(world):
    start()
    world.weights = "second"
    assert "weights" in run("resume", code=2).stderr
    world.sibling.write_text("class Model: pass\n")
    assert "layers.py" in run("resume", "--minutes", 1, code=2).stderr
    assert "layers.py" in run("export", "--patch", "fast.patch", code=2).stderr
    assert world.done == ALL_WORK


def test_other_hardware_measures_everything_again(world):
    start()
    world.hardware = world.hardware.model_copy(update={"threads": 8})
    world.faults["evaluate", 4] = KeyboardInterrupt()
    assert "threads" in run("resume", code=130).stderr
    assert (status()["result"], status()["hotspots"][0]["correct"]) == (None, 1)
    run("resume")
    assert world.done == {"profile": 2, "write": 3, "evaluate": 6, "assemble": 2, "race": 2}
    assert status()["spent"]["candidates"] == 3


def test_one_writer_and_any_readers(world, tmp_path):
    start()
    assert "autokernel resume" in start(code=2).stderr
    with SessionFolder(tmp_path / "séance 1").locked():
        assert status()["state"] == "running"
        assert "Another autokernel process" in run("resume", code=2).stderr
        run("export", "--patch", "fast.patch")
    assert status()["state"] == "finished"


def test_a_bad_model_leaves_no_session_in_the_way(world):
    run("optimize", "model.py", "--candidates", 1)
    world.faults["profile", 1] = SetupError("no get_inputs")
    assert "no get_inputs" in start(code=2).stderr
    assert status()["spent"]["candidates"] == 1
    start()


@pytest.mark.parametrize("moment", ["write", "evaluate"])
def test_a_region_that_breaks_the_tools_is_set_aside(world, moment):
    world.faults[moment, 1] = KeyError("odd region") if moment == "write" else SetupError("odd region")
    start()
    assert "odd region" in status()["hotspots"][0]["done"]
    assert status()["result"]


def test_a_full_disk_is_not_blamed_on_the_candidate(world, monkeypatch):
    def fill_the_disk(problem, source):
        patch.setattr(disk.tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
        return Evaluation(stage="smoke", reason="the compiler failed")

    with monkeypatch.context() as patch:
        patch.setattr(world, "evaluate", fill_the_disk)
        assert "disk is full" in start(code=2).stderr
    assert status()["spent"]["candidates"] == 0
    run("resume")
    assert (status()["hotspots"][0]["correct"], world.done["write"]) == (3, 3)


def test_a_baseline_lost_to_a_full_disk_voids_the_race(world):
    race = world.verdict.race.model_copy(update={"skipped": {"freezing": "No space left on device"}})
    world.verdict = world.verdict.model_copy(update={"race": race})
    assert "disk was full" in start(code=2).stderr
    assert status()["result"] is None


def test_newer_and_damaged_sessions_are_refused(world, tmp_path):
    start()
    path = tmp_path / "séance 1/session.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    assert "Upgrade autokernel" in run("status", code=2).stderr
    path.write_text("something else" * 99)
    assert "not a database" in run("resume", code=2).stderr


@pytest.fixture
def server():
    def script(request):
        return f"```python\nclass ModelNew: ...  # {len(server.requests) + 1}\n```"

    with LoopbackLlm(script) as server:
        server.flags = ["--llm", "openai/unlisted", "--api-base", server.api_base()]
        yield server


def test_a_stored_reply_is_not_paid_for_twice(world, server, monkeypatch):
    put = Log.put

    def die_before_the_draft_is_stored(log, text):
        if text.startswith("class ModelNew"):
            raise KeyboardInterrupt
        return put(log, text)

    with monkeypatch.context() as patch:
        patch.setattr(Log, "put", die_before_the_draft_is_stored)
        start(*server.flags, "--price", "1,10", candidates=1, code=130)
    run("resume")
    assert len(server.requests) == 1
    assert (status()["spent"]["candidates"], status()["spent"]["dollars"]) == (1, pytest.approx(0.003))


def test_dollars_are_checked_before_each_call(world, server):
    flags = *server.flags, "--price", "0,100"  # a call costs 0.02, and a coder's may cost 1.60
    assert "--dollars" in start(*flags, "--dollars", 1.61, candidates=2).stderr
    assert (len(server.requests), status()["spent"]["candidates"]) == (2, 1)  # a coder and a judge
    run("resume", "--dollars", 1)
    assert status()["spent"]["candidates"] == 2


def test_an_unpriced_model_cannot_take_dollars(world, server):
    assert "--price" in start(*server.flags, "--dollars", 1, code=2).stderr
    result = start(*server.flags, candidates=1)
    assert "not tracked" in result.stderr and "not tracked" in result.stdout


@pytest.mark.parametrize(("code", "words"), [(401, "key"), (503, "keeps failing")])
def test_a_failing_llm_stops_the_run_resumably(world, server, code, words):
    working, server.script = server.script, lambda request: failure(code, "no")
    assert words in start(*server.flags, code=2).stderr
    assert (status()["state"], status()["spent"]["candidates"]) == ("stopped", 1)
    server.script = working
    run("resume")
    assert (status()["spent"]["candidates"], world.done["write"]) == (3, 1)


@pytest.mark.parametrize(
    "flags",
    [
        ["--backend", "fortran"],
        ["--backend", "cpp", "--device", "cuda"],
        ["--region", "no.function"],
        ["--start-from", "missing.py"],
        ["--effort", "high"],
        ["--search", "annealing"],
        ["--minutes", "nan"],
        ["--candidates", "0"],
        ["--price", "3", "--llm", "openai/x"],
        ["--price", "3,15"],
    ],
)
def test_flags_that_cannot_work_are_refused(world, tmp_path, flags):
    assert flags[0] in run("optimize", "model.py", *flags, code=2).stderr
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("command", ["--help", "status"])
def test_quick_commands_import_nothing_slow(world, command):
    start()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autokernel", command], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "networkx", "jinja2", "openai"})
