"""A session that version 0.1.0 stored, with what that version said of it. Its LLM was a scripted server."""

import contextlib
import gzip
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from world import run, status

from autokernel.harness.evaluate import Harness
from autokernel.pipeline.session import read_session

SAMPLE = Path(__file__).with_name("format_1")


@pytest.fixture
def folder(tmp_path):
    shutil.copy(SAMPLE / "model.py", tmp_path)
    shutil.copytree(SAMPLE / "session.problems", tmp_path / "session/session.problems")
    script = gzip.decompress((SAMPLE / "session.sql.gz").read_bytes()).decode()
    with contextlib.closing(sqlite3.connect(tmp_path / "session/session.sqlite")) as database:
        database.executescript(script.replace("{HOME}", str(tmp_path)))
    return tmp_path / "session"


def test_it_reports_the_same(folder):
    then, now = json.loads((SAMPLE / "status.json").read_text()), status(folder)
    for key in ("state", "spent", "outcome"):
        assert now[key] == then[key]
    assert then["result"].items() <= now["result"].items()
    for before, after in zip(then["hotspots"], now["hotspots"], strict=True):
        assert before.items() <= after.items()


def test_its_replies_become_traces(folder, tmp_path):
    run("export", folder, "--traces", tmp_path / "traces.jsonl")
    traces = [json.loads(line) for line in (tmp_path / "traces.jsonl").read_text().splitlines()]
    assert sum(trace["dollars"] for trace in traces) == pytest.approx(status(folder)["spent"]["dollars"])


def test_its_kernels_still_pass_and_its_search_goes_on(folder):
    with read_session(folder) as session:
        best = next(each for each in session.ledger.candidates.values() if each.evaluation.accepted)
        problem, source = session.problem(best.request.hotspot), session.log.get(best.draft.source)
        session.scheduler.limits = session.scheduler.limits.model_copy(update={"candidates": 99})
        assert session.scheduler.propose().number == session.ledger.requests + 1
        assert "__init__.py" in session.load_files(session.result.files)
    assert Harness(None).evaluate(problem, source, timed=False).accepted
