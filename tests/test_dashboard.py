"""What the dashboard and the report say of a session, without a browser."""

import html
import json
import re
import socket
import statistics
import subprocess
import sys
from concurrent.futures import Future
from urllib.parse import unquote

import made_up
import pytest
from made_up import REJECTED, correct, raced
from search_world import LLM, World
from shown_sessions import Writer, profile, source
from starlette.testclient import TestClient
from test_format_1 import folder as format_1  # noqa: F401
from world import run, status

from autokernel.bench.dashboard import grow
from autokernel.core import events
from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters, KernelCounters
from autokernel.core.metrics import METRICS
from autokernel.core.race import ModelVerdict
from autokernel.dashboard import report
from autokernel.dashboard.assets import plotly_js, quick_to_start
from autokernel.dashboard.coverage import coverage_of
from autokernel.dashboard.grid import grid_of
from autokernel.dashboard.history import History, read_history
from autokernel.dashboard.listing import diff_hunks, source_lines
from autokernel.dashboard.pages import Pages
from autokernel.dashboard.server import listen, make_app
from autokernel.harness.race import summarise
from autokernel.pipeline.session import read_session
from autokernel.pipeline.status import describe
from autokernel.store.folder import SessionFolder


@pytest.fixture
def writer(tmp_path):
    return Writer(tmp_path / "séance 1")


def page(path, name=""):
    with read_history(path) as history:
        return Pages(history).page(name)


def client_of(history, host):
    replay = Future()
    replay.set_result(history)
    return TestClient(make_app(replay), base_url=f"http://{host}")


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def figure(markup, name):
    found = re.search(f"id=\"{name}\" data-figure='([^']*)'", markup)
    return found and json.loads(found[1])


def over_eager_alone():
    samples = {"eager": (30,), "patched": (10,)}
    return ModelVerdict(accepted=True, reason="matches", race=summarise(samples, {"torch.compile": "no g++"}))


@pytest.mark.parametrize(
    ("verdict", "headline", "detail"),
    [
        (raced(10), "2.00x faster", "beats the best baseline, torch.compile"),
        (raced(20), "No measurable gain", "not measurably faster"),
        (raced(19.5), "No measurable gain", "0.97 to 1.08"),
        (raced(25), "Slower than PyTorch", "loses to torch.compile"),
        (over_eager_alone(), "No verified win", "Skipped torch.compile: no g++"),
        (ModelVerdict(accepted=False, reason="row 3 differs"), "The check failed", "row 3 differs"),
        (None, "No result", "could be assembled"),
    ],
)
def test_only_a_won_race_is_called_faster(writer, verdict, headline, detail):
    writer.finish(verdict, writer.candidate(source(4), correct(2)))
    overview = page(writer.path)
    assert re.search("<h1[^>]*>(.*)</h1>", overview)[1] == headline
    assert detail in words(overview) and "Test CPU (AVX2, 2 threads)" in words(overview)
    assert ("Within what rounding explains" in overview) == bool(verdict and verdict.accepted)
    assert ("in the patch" in page(writer.path, "candidate/1")) == headline.endswith("faster")


def test_a_session_is_shown_before_its_profile_and_before_its_first_candidate(tmp_path):
    writer = Writer(tmp_path / "new", profiled=False)
    assert "No result yet" in page(writer.path) and "not been profiled" in page(writer.path)
    writer.record(events.Profiled(profile=profile(), patched_model=""))
    assert "No kernel has been timed" in page(writer.path)
    assert "There is no candidate" in page(writer.path, "hotspot/matmul")


def test_an_older_race_is_marked_while_the_search_goes_on(writer):
    writer.finish(raced(10), writer.candidate(source(4), correct(2)))
    assert "has gone on since" not in page(writer.path)
    writer.candidate(source(8), correct(1))
    assert "after 1 candidates. The search has gone on since" in words(page(writer.path))


def test_the_headline_can_be_recomputed_from_the_report(writer, tmp_path):
    # The ratio of the medians would be 2.
    samples = {"patched": (1, 2, 5.000001), "eager": (9, 9, 9), "torch.compile": (3, 5.1234567, 4)}
    race = summarise(samples, {})
    writer.finish(ModelVerdict(accepted=True, reason="", race=race), writer.candidate(source(4), correct(2)))
    run("report", writer.path, "--html", tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    raw = json.loads(unquote(re.search('href="data:application/json,([^"]*)"', text)[1]))
    ratios = [
        a / b for a, b in zip(*map(raw["samples_ms"].get, (raw["best_baseline"], "patched")), strict=True)
    ]
    assert statistics.median(ratios) == race.speedup == 5.1234567 / 2
    assert "<b>2.5617</b>" in text and "The speedup, 2.5617, is the median ratio" in text


@pytest.mark.parametrize(
    ("hotspots", "left"),
    [
        (["matmul"], {"softmax": 0.1}),
        (["block"], {"matmul": 0.3}),
        (["matmul", "block"], {}),
        (["softmax"], {"matmul": 0.6}),
    ],
)
def test_what_stayed_on_pytorch_is_read_from_the_files_that_raced(writer, hotspots, left):
    chosen = {name: writer.candidate(source(4, name), correct(5), hotspot=name) for name in hotspots}
    writer.candidate(source(8), correct(1), hotspot=hotspots[0])  # faster alone, but not chosen
    coverage = coverage_of(writer.finish(raced(10), *chosen.values()).session)
    assert {name: kernel.number for name, kernel in coverage.kernels.items()} == chosen
    assert {hotspot.id: share for hotspot, share in coverage.left} == pytest.approx(left)
    assert coverage.replaced_share == pytest.approx(0.7 - sum(left.values()))
    assert ("No hotspot stayed" in page(writer.path)) == (not left)


@pytest.mark.parametrize(
    ("evaluation", "verdict", "stages"),
    [
        (correct(None), "untimed", ["passed"] * 5),
        (Evaluation(stage=None, ran=False, reason="compiled"), "not run", ["not run"] * 5),
        (
            Evaluation(stage="stability", reason="overflows"),
            "rejected",
            ["passed", "passed", "failed", "no verdict", "no verdict"],
        ),
    ],
)
def test_a_candidate_without_a_timing_gets_no_speedup(writer, evaluation, verdict, stages):
    writer.candidate(source(4), evaluation)
    pages = [page(writer.path, name) for name in ("", "hotspot/matmul", "candidate/1")]
    assert not re.search(r"\dx\b", " ".join(map(words, pages)))
    assert figure(pages[0], "progress") is None and figure(pages[1], "attempts") is None
    assert figure(pages[1], "family-tree")["data"][-1]["name"] == verdict
    assert f"Candidate 1 {verdict}" in words(pages[2])
    assert re.findall(r"</b> <span>(.*?)</span></li>", pages[2]) == stages


def test_the_charts_plot_what_was_measured(writer):
    for tile, (evaluation, parent) in enumerate(
        [(correct(5), None), (correct(8), 1), (REJECTED, 1), (correct(2), 3)]
    ):
        writer.candidate(source(tile), evaluation, parent=parent)
    overview = page(writer.path)
    (line,) = figure(overview, "progress")["data"]
    assert (line["x"], line["y"]) == ([0.5, 2, 2], [2, 5, 5])
    matmul = figure(overview, "roofline")["data"][2]
    assert matmul["x"] == [50, 50] and matmul["y"] == pytest.approx([0.005, 0.025])
    assert "5.00x 50% 2.00 ms 3 of 4" in words(overview)  # two calls, each 1 ms above the floor
    *_, timed, rejected = figure(page(writer.path, "hotspot/matmul"), "family-tree")["data"]
    assert (timed["x"], timed["y"], rejected["x"], rejected["y"]) == ([0, 1, 2], [1, 0.5, 1.5], [1], [1.5])


def test_other_hardware_voids_the_figures(writer):
    writer.finish(raced(10), writer.candidate(source(4), correct(2)))
    other = made_up.HARDWARE.model_copy(update={"name": "Another"})
    writer.record(events.Profiled(profile=profile(hardware=other), patched_model=""))
    assert "No result yet" in page(writer.path) and figure(page(writer.path), "progress") is None
    assert "Candidate 1 not checked here" in words(page(writer.path, "candidate/1"))
    writer.record(events.Evaluated(number=1, evaluation=correct(5)))
    assert figure(page(writer.path), "progress")["data"][0]["y"] == [2, 2]


def test_a_candidate_shows_its_counters_and_doubts(writer):
    evaluation = correct(0.1).beside_floor(1.0)
    writer.candidate(source(4), evaluation)
    launch = KernelCounters(name="gemm", metrics={METRICS["occupancy"]: 37.5})
    digest = writer.session.ledger.candidates[1].draft.source
    writer.record(events.Counted(hotspot="matmul", source=digest, counters=Counters(launches=(launch,))))
    text = words(page(writer.path, "candidate/1"))
    assert "Nsight Compute: gemm occupancy37.5" in text and "beyond the roofline" in text
    assert "100x doubtful" in words(page(writer.path))


def test_the_grid_gives_each_elite_a_place_of_its_own(writer):
    for tile, (accumulators, prefetches) in enumerate([(16, False), (4, True), (4, False), (4, False)]):
        evaluation = correct(9 - tile, accumulators=accumulators)
        evidence = evaluation.evidence.model_copy(update={"prefetches": prefetches})
        writer.candidate(source(tile), evaluation.model_copy(update={"evidence": evidence}))
    grid = grid_of(writer.session.ledger.fronts["matmul"].archive)
    assert (grid.common, grid.columns) == ("cpp, 1 launches", ["4-7 accumulators", "16-31 accumulators"])
    rows = {row: [elite and elite.number for elite in elites] for row, elites in grid.rows}
    assert rows == {"no prefetch": [4, 1], "prefetch": [2, None]}


def test_colours_and_diffs_keep_the_text():
    old, new = source(4, "a <b> & \t'é' \x0c"), source(8, "a <b> & \t'é' \x0c") + "x = '" + "y" * 500 + "\n"
    shown = [html.unescape(re.sub("</?span[^>]*>", "", line.html)) for line in source_lines(new)]
    assert shown == new.split("\n")[:-1]
    (hunk,) = diff_hunks(old.replace("\n", "\r\n"), new)
    changed = [line[:3] for line in hunk if line.kind != "same"]
    assert changed == [("removed", 4, None), ("added", None, 4), ("added", None, 7)]
    assert diff_hunks(old, old) == []


@pytest.mark.parametrize("search", ["map-elites", "mcts", "bandit"])
def test_every_page_of_a_search_renders(tmp_path, search):
    world = World(tmp_path, llm=LLM, search=search).run(width=3)
    history = History(world.session.folder, world.session.log)
    assert describe(history, running=False) == describe(world.session, running=False)
    pages = Pages(history)
    assert all(f"Candidate {n} " in pages.page(f"candidate/{n}") for n in world.ledger.candidates)
    hotspots = "".join(pages.page(f"hotspot/{name}") for name in world.ledger.fronts)
    assert ("Tree of intentions" in hotspots) == (search == "mcts")
    assert "Candidates24" in words(pages.page(""))


def test_a_session_of_format_1_is_reported_as_it_was_and_stays_untouched(format_1, tmp_path):  # noqa: F811
    before = {path: path.read_bytes() for path in format_1.rglob("*") if path.is_file()}
    told = json.loads(run("report", format_1, "--html", tmp_path / "a b/é.html", "--json").stdout)
    text = (tmp_path / "a b/é.html").read_text()
    assert (told["result"], told["outcome"]) == (status(format_1)["result"], status(format_1)["outcome"])
    assert "Slower than PyTorch" in text and told["outcome"] in text
    assert "addmm_relu 1a75: " in words(page(format_1)) and str(tmp_path) not in text
    assert before == {path: path.read_bytes() for path in format_1.rglob("*") if path.is_file()}


def test_a_long_report_keeps_the_best_and_the_newest(writer, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MOST_CANDIDATES", 3)
    for tile, (ms, parent) in enumerate([(5, None), (2, 1), (6, 1), (7, 1), (8, 1)]):
        writer.candidate(source(tile), correct(ms), parent=parent)
    run("report", writer.path, "--html", tmp_path / "report.html")
    packed = json.loads(re.search('id="packed">(.*?)</script>', (tmp_path / "report.html").read_text())[1])
    assert {name for name in packed if "candidate" in name} == {"candidate/1", "candidate/2", "candidate/5"}


def test_a_report_replaces_only_a_report(writer, tmp_path):
    for _ in range(2):
        run("report", writer.path, "--html", tmp_path / "report.html")
    (tmp_path / "index.html").write_text("<!doctype html><p>mine")
    assert "did not write it" in run("report", writer.path, "--html", tmp_path / "index.html", code=2).stderr
    assert (tmp_path / "index.html").read_text() == "<!doctype html><p>mine"
    assert "is a folder" in run("report", writer.path, "--html", tmp_path, code=2).stderr
    assert "no session in" in run("report", tmp_path, "--html", tmp_path / "new.html", code=2).stderr


def test_the_dashboard_names_what_keeps_it_from_starting(writer, tmp_path):
    assert "no session in" in run("dashboard", tmp_path, code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "already in use" in run("dashboard", writer.path, "--port", taken.getsockname()[1], code=2).stderr
        )


def test_the_server_is_for_this_machine_and_only_reads(writer):
    with listen(0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
    with read_history(writer.path) as history:
        client = client_of(history, "localhost:8000")
        assert client.get("/page").status_code == 200
        assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]
        assert client.get("/page", headers={"Host": "localhost.example:8000"}).status_code == 400
        assert client.post("/page").status_code == 405
        for name in ("candidate/1", "candidate/" + "9" * 5000, "candidate/²", "hotspot/x", "system/x", "x"):
            assert client.get("/page", params={"name": name}).status_code == 404


def test_following_a_log_gives_what_reading_it_afresh_does(writer):
    with read_history(writer.path) as history:
        client = client_of(history, "127.0.0.1")
        for tile in range(3):
            seen = client.get("/page").headers["X-Version"]
            assert client.get("/page", params={"seen": seen}).status_code == 204
            writer.candidate(source(tile), correct(5 - tile))
            assert client.get("/page", params={"seen": seen}).text == page(writer.path)


def test_plotly_starts_with_scatter_traces_alone():
    assert b".register([])" in plotly_js() and b"this, (function () {" in plotly_js()[:1000]
    assert quick_to_start(b"another.register([a(),b()]);") == b"another.register([a(),b()]);"


def test_reading_imports_no_torch(writer, tmp_path):
    writer.finish(raced(10), writer.candidate(source(4), correct(2)))
    code = (
        "import sys; sys.modules['torch'] = None; import autokernel.dashboard.server; "
        "from autokernel.cli.main import main; main()"
    )
    command = [sys.executable, "-c", code, "report", writer.path, "--html", tmp_path / "report.html"]
    assert (
        "beats the best baseline"
        in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


def test_the_benchmark_grows_a_copy(format_1, tmp_path):  # noqa: F811
    with read_session(format_1) as session:
        grow(session, SessionFolder(tmp_path), 200)  # more events than a log reads at once
    grown = status(tmp_path)
    assert (grown["spent"]["candidates"], grown["result"]) == (200, status(format_1)["result"])
    assert "Unroll the loop" in page(tmp_path, "candidate/200")
