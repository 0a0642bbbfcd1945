"""Stopping, resuming and exporting."""

import contextlib
import errno
import shutil
import sqlite3
import subprocess
import sys

import made_up
import pytest
from world import run, start, status, world_fixture  # noqa: F401

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.core.race import ModelVerdict
from autokernel.pipeline import alternative
from autokernel.store import disk
from autokernel.store.folder import SessionFolder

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
    assert "exactly this patch" in run("export", "--patch", "again.patch", code=2).stderr
    assert world.done == ALL_WORK


def test_a_patched_file_is_optimized_again(world, tmp_path):
    def apply_the_result():
        run("export", "--patch", "fast.patch")
        subprocess.run(["git", "apply", "fast.patch"], check=True)
        return (tmp_path / "model_kernels/kernels/a.py").read_text()

    original = world.model.read_text()
    start()
    assert apply_the_result() == "kernel 3\n"
    run("resume", "--candidates", 1)
    assert apply_the_result() == "kernel 4\n"
    assert "already patched" in run("optimize", "model.py", "--candidates", 2, "--no-memory").stderr
    assert apply_the_result() == "kernel 2\n"
    assert world.model.read_text().count("Added by autokernel") == 1
    world.model.write_text(original)
    run("export", "--into", "undone")
    world.model.write_text(original + "SIZE = 2\n")
    assert "has changed" in run("export", "--into", "changed", code=2).stderr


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


def test_another_elite_gets_a_race_of_its_own(world, tmp_path, monkeypatch):
    def in_a_cell_of_its_own(problem, source):
        evaluation = made_up.correct(9 / int(source[-1]))
        evidence = Evidence(backend="cpp", launches=int(source[-1]))
        return evaluation.model_copy(update={"evidence": evidence})

    monkeypatch.setattr(world, "evaluate", in_a_cell_of_its_own)
    monkeypatch.setattr(alternative, "kernel_path", lambda hotspot: "kernels/a.py")
    start()
    assert "not a timed elite" in run("export", "--into", "other", "--elite", 9, code=2).stderr
    run("export", "--into", "other", "--elite", 1)
    assert ((tmp_path / "other/kernels/a.py").read_text(), world.done["race"]) == ("kernel 1\n", 2)
    world.verdict = made_up.raced(25)
    run("export", "--into", "slower", "--elite", 1, code=1)
    run("export", "--into", "fastest")
    assert (tmp_path / "fastest/kernels/a.py").read_text() == "kernel 3\n"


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
