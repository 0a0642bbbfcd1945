"""Listing sessions, freeing their disk, and what the command line does for a shell."""

import contextlib
import json
import os
import pty
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from world import run, start, status, world_fixture  # noqa: F401

from autokernel.runtime.build import cache_folder
from autokernel.store.folder import SessionFolder


@pytest.fixture
def two(world, tmp_path, monkeypatch):
    """A session in the state folder, and a later one in a folder of the user's."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run("optimize", "model.py", "--candidates", 1)
    start(candidates=1)
    return [Path(each["session"]) for each in listed()]


def listed(*flags):
    return json.loads(run("sessions", *flags, "--json").stdout)["sessions"]


def test_sessions_are_listed_wherever_they_are(two, tmp_path):
    assert two[0].is_relative_to(tmp_path / "state") and two[1] == tmp_path / "séance 1"
    size = sum(path.stat().st_size for path in two[1].rglob("*") if path.is_file())
    (two[1] / "notes.txt").write_text("not the session's")
    expected = {"model": str(tmp_path / "model.py"), "state": "finished", "bytes": size, "speedup": 2}
    assert listed()[1].items() >= expected.items()
    assert all(str(path) in run("sessions").stdout for path in two)
    shutil.move(two[1], "moved")
    assert (len(listed()), len(listed("moved"))) == (1, 1)


def test_only_a_sessions_own_files_are_removed(two, tmp_path):
    (two[1] / "session.notes").write_text("mine")
    (two[1] / "session.problems/link").symlink_to(tmp_path)
    (two[1] / "session.output").write_text("printed")
    assert "Say what" in run("sessions", "--remove", code=2).stderr
    assert "no session in" in run("sessions", "--remove", two[1], "missing", code=2).stderr
    assert len(listed()) == 2
    run("sessions", "--remove", two[1])
    assert [path.name for path in two[1].iterdir()] == ["session.notes"] and Path("model.py").exists()
    assert status()["session"] == str(two[0])
    run("sessions", "--remove", "--all")
    assert not two[0].exists() and listed() == []
    assert "no session yet" in run("status", code=2).stderr


def test_only_old_sessions_are_removed(two):
    os.utime(two[0] / "session.sqlite", (0, 0))
    assert "--older-than" in run("sessions", "--remove", "--older-than", "nan", code=2).stderr
    run("sessions", "--remove", "--older-than", 30)
    assert [each["session"] for each in listed()] == [str(two[1])]


def test_a_running_session_and_its_cache_are_kept(two):
    cache_folder().mkdir(parents=True)
    (cache_folder() / "kernel.so").write_bytes(bytes(1000))
    with SessionFolder(two[1]).locked():
        freed = json.loads(run("sessions", "--remove", "--all", "--clear-cache", "--json", code=1).stdout)
    assert freed["removed"] == [str(two[0])] and list(freed["kept"]) == [str(two[1]), str(cache_folder())]
    assert "Freed 1,000 bytes" in run("sessions", "--clear-cache").stdout
    assert not any(cache_folder().iterdir()) and status()["state"] == "finished"


def test_another_programs_database_is_kept_and_a_damaged_session_is_not(two):
    (two[0] / "session.sqlite").write_text("damaged" * 99)
    (two[1] / "session.sqlite").unlink()
    with contextlib.closing(sqlite3.connect(two[1] / "session.sqlite")) as database:
        database.execute("CREATE TABLE logins (name)")
    assert [each["state"] for each in listed()] == ["unreadable"] * 2
    assert "another program's" in run("sessions", "--remove", "--all", code=1).stdout
    assert not two[0].exists() and (two[1] / "session.sqlite").exists()


def autokernel(*arguments, terminal=False, **variables):
    environment = {k: v for k, v in os.environ.items() if "COLOR" not in k} | {"TERM": "xterm"} | variables
    command = [sys.executable, "-m", "autokernel", *arguments]
    if not terminal:
        return subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
    screen, end = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(end):
        subprocess.run(command, env=environment, stdout=end, stderr=end, check=True)
        return shown.read(4096).decode()


def test_output_is_plain_in_a_pipe_and_under_no_color(world):
    assert "\x1b" in autokernel("sessions", terminal=True)
    for text in (autokernel("sessions"), autokernel("sessions", terminal=True, NO_COLOR="1")):
        assert "Sessions: 0" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("words", "offer"), [("sess", "sessions"), ("optimize model.py --min", "--minutes"), ("export ", "")]
)
def test_a_shell_completes_commands_and_flags(words, offer):
    line = {"COMP_WORDS": f"autokernel {words}", "COMP_CWORD": str(words.count(" ") + 1)}
    assert autokernel(_AUTOKERNEL_COMPLETE="complete_bash", **line).strip() == offer
