"""Money, faults and concurrency of a run's LLM calls, its settings and its traces."""

import itertools
import json
import threading
import time

import made_up
import pytest
from loopback_llm import Completion, LoopbackLlm, failure
from world import advice, is_judge, kernel, run, start, status, world_fixture  # noqa: F401

from autokernel.core.evaluation import Evaluation
from autokernel.store.log import Log

PATIENCE_S = 120


@pytest.fixture
def server():
    numbers = itertools.count(2)

    def script(request):
        return advice() if is_judge(request.system) else kernel(next(numbers))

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
    flags = *server.flags, "--price", "0,100"  # a call costs 0.02, and the shortest of a coder may cost 0.40
    assert "of --dollars is left" in start(*flags, "--dollars", 0.41, candidates=2).stderr
    assert len(server.requests) == 2  # a coder and a judge
    assert server.requests[0].output_limit <= 4100
    run("resume", "--dollars", 1, "--candidates", 1)
    assert len(server.requests) > 2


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


def test_passing_faults_are_retried(world, server):
    working, faults = server.script, [failure(429, "slow down"), failure(500, "oops"), None]
    server.script = lambda request: faults.pop() if faults else working(request)
    assert start(*server.flags, candidates=1).stderr.count("Trying again") == 3
    assert status()["hotspots"][0]["correct"] == 1


def test_a_reply_without_code_costs_no_evaluation(world, server):
    server.script = lambda request: "This is 100x faster."
    assert "rejected at smoke" in start(*server.flags, candidates=1).stderr
    assert (status()["hotspots"][0]["correct"], world.done["evaluate"]) == (0, 0)


def test_requests_are_in_flight_together(world, server):
    working, together = server.script, threading.Barrier(3, timeout=PATIENCE_S)

    def script(request):
        if server.requests.index(request) < 3:
            together.wait()
        return working(request)

    server.script = script
    start(*server.flags, "--parallel", 3, candidates=9)
    assert not together.broken and status()["spent"]["candidates"] == 9


def test_the_ceiling_holds_when_every_call_in_flight_costs_its_most(world, server):
    working, billed = server.script, []

    def script(request):
        billed.append(request.output_limit * 100 / 1e6)
        time.sleep(0.05)
        return Completion(working(request), tokens=(0, request.output_limit))

    server.script = script
    start(*server.flags, "--price", "0,100", "--dollars", 10, "--parallel", 8, candidates=40)
    assert 9 < sum(billed) <= 10 + 1e-9
    assert status()["spent"]["dollars"] == pytest.approx(sum(billed))


def test_a_call_cut_off_by_ctrl_c_counts_at_its_most(world, server, monkeypatch):
    working, release = server.script, threading.Event()

    def hang(request):
        release.wait(PATIENCE_S)

    def interrupt(*_):
        while not server.requests:
            time.sleep(0.01)
        raise KeyboardInterrupt

    server.script = hang
    with monkeypatch.context() as patch:
        patch.setattr("autokernel.pipeline.searching.futures.wait", interrupt)
        start(*server.flags, "--price", "0,100", candidates=1, code=130)
    server.script = working
    release.set()
    assert "was in flight" in run("resume").stderr
    assert status()["spent"]["dollars"] == pytest.approx((server.requests[0].output_limit + 200) * 100 / 1e6)


def test_each_role_has_its_model(world, server):
    start(*server.flags, "--judge-llm", "openai/critic", candidates=3)
    models = {(is_judge(request.system), request.body["model"]) for request in server.requests}
    assert models == {(False, "unlisted"), (True, "critic")}


def test_flags_beat_the_environment_which_beats_the_file(world, server, tmp_path, monkeypatch):
    text = f'llm = "openai/from-file"\napi-base = "{server.api_base()}"\nprice = [1, 10]\ncandidates = 1\n'
    (tmp_path / "autokernel.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    run("optimize", "model.py", "--no-memory")
    assert status()["spent"]["dollars"] == pytest.approx(0.003)
    monkeypatch.setenv("AUTOKERNEL_LLM", "openai/from-environment")
    run("optimize", "model.py", "--no-memory")
    run("optimize", "model.py", "--no-memory", "--llm", "openai/from-flag")
    run("optimize", "model.py", "--no-memory", "--llm", "none")
    assert [request.body["model"] for request in server.requests] == [
        "from-file",
        "from-environment",
        "from-flag",
    ]


def test_a_settings_file_may_name_playbooks_in_the_home_folder(world, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "autokernel.toml").write_text('playbooks = "~/notes"')
    assert f"folder {tmp_path}/home/notes is not" in run("optimize", "model.py", code=2).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [("llm = ", "not valid TOML"), ("dolars = 1", "Use dollars"), ('api_key = "sk-secret"', "environment")],
)
def test_a_bad_settings_file_is_named(world, tmp_path, text, cause):
    (tmp_path / "autokernel.toml").write_text(text)
    told = run("optimize", "model.py", code=2).stderr
    assert "autokernel.toml" in told and cause in told and "sk-secret" not in told


def test_traces_reward_what_was_measured(world, server, tmp_path, monkeypatch):
    verdicts = [made_up.correct(2), Evaluation(stage="shapes", reason="wrong values")]
    monkeypatch.setattr(world, "evaluate", lambda problem, source: verdicts.pop())
    start(*server.flags, candidates=2)
    run("export", "--traces", "model.py", code=2)
    run("export", "--traces", "traces.jsonl")
    traces = [json.loads(line) for line in (tmp_path / "traces.jsonl").read_text().splitlines()]
    rewards = [(trace["role"], trace["reward"], trace["parent_reward"]) for trace in traces]
    assert rewards == [("coder", 0, None), ("judge", 5, 0), ("coder", 5, 0)]
    assert [trace["messages"][1]["content"] for trace in traces] == [
        request.user for request in server.requests
    ]
    assert traces[0]["evaluation"]["reason"] == "wrong values"
