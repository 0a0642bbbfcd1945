import json
import random

import pytest
from briefs import PROBLEM
from made_up import HARDWARE, hotspot, profile
from search_world import ToySpace
from typer.testing import CliRunner

from autokernel.bench.search import measure
from autokernel.bench.search.contest import ENTRANTS, compare
from autokernel.bench.search.table import Kind, Table, grid, narrowed, read_tables
from autokernel.bench.search.timing import own_effects
from autokernel.cli.main import app
from autokernel.core.evaluation import Evidence
from autokernel.core.progress import Progress
from autokernel.store.memory import memories

KERNELS = len(list(grid(ToySpace.knobs)))


def made_up_table(*passes):
    return Table(
        name="toy",
        model="toy",
        hardware=HARDWARE,
        ceilings=profile().ceilings,
        hotspot=hotspot("a"),
        problem=PROBLEM,
        knobs=ToySpace.knobs,
        kinds=(Kind(evidence=Evidence(backend="cpp", launches=1), traits=()),),
        points=range(KERNELS),
        kind_of=[0] * KERNELS,
        speedups=passes,
    )


def bench(*words):
    return CliRunner().invoke(app, ["bench", "search", *map(str, words)])


def test_a_grid_takes_each_knobs_first_values():
    assert [knob.values for knob in narrowed(ToySpace.knobs, 12)] == [
        ("6", "4", "2"),
        ("128", "64"),
        ("off", "on"),
    ]
    assert narrowed(ToySpace.knobs, 999) == ToySpace.knobs


def test_a_lucky_timing_earns_nothing():
    steady = [2.0] + [1.0] * (KERNELS - 1)
    lucky = [2.0] + [3.0] * (KERNELS - 1)
    region = compare(made_up_table(lucky, steady, steady), seeds=1, budget=3)
    assert {standing.curve for standing in region.standings.values()} == {(2.0, 1.0, 1.0)}


def test_a_run_that_never_comes_near_counts_past_its_budget():
    speedups = [1.0] * (KERNELS - 1) + [2.0]
    standings = compare(made_up_table(speedups, speedups), seeds=1, budget=1).standings.values()
    assert {(standing.candidates_to_near, standing.reached) for standing in standings} == {(2, 0)}


def test_the_command_reports_every_entrant_memory_and_replay(tmp_path):
    speedups = [0.0 if kernel == 1 else 1 + kernel / 20 for kernel in range(KERNELS)]
    (tmp_path / "toy.json").write_text(made_up_table(speedups, speedups).model_dump_json())
    flags = "--tables", tmp_path, "--seeds", 1, "--candidates", 12, "--plot", tmp_path / "a b" / "plot.svg"
    before = memories()
    report = json.loads(bench(*flags, "--replay", 30, "--json").stdout)
    assert {overall["policy"] for overall in report["policies"]} == set(ENTRANTS)
    assert {len(standing["curve"]) for standing in report["regions"][0]["standings"].values()} == {12}
    assert report["memory"][0]["second_needed"] == 1 < report["memory"][0]["first_needed"]
    assert [replay["candidates"] for replay in report["replays"]] == [30, 30, 30, 30, 300]
    assert "Test CPU" in (tmp_path / "a b" / "plot.svg").read_text()
    assert "(default)" in bench(*flags, "--replay", 0).stdout
    assert memories() == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tables", "nowhere"], "no tables"),
        (["--measure", "m.py"], "--tables"),
        (["--plot", "x.txt"], ".png"),
    ],
)
def test_bad_input_is_named(flags, words):
    result = bench(*flags)
    assert result.exit_code == 2 and words in result.stderr


def test_a_table_is_measured_on_real_kernels(tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text(
        PROBLEM.replace(
            "self.linear = torch.nn.Linear(48, 64)", "self.register_buffer('w0', torch.randn(48, 64))"
        ).replace("self.linear(x)", "x @ self.w0")
    )
    region = hotspot("a", eager_ms=1, folder=tmp_path)
    monkeypatch.setattr(measure, "profile_model", lambda *_: profile(region))
    measure.measure_model(tmp_path / "a.py", tmp_path, measure.Size(1, 4, 0), Progress())
    (table,) = read_tables(tmp_path)
    assert len(table.speedups) == 5 and len(table.points) == 4
    assert all(speedup > 0 for speedups in table.speedups for speedup in speedups)
    assert table.kind(0).evidence.vector_bits >= 128
    assert str(tmp_path) not in table.model_dump_json()


def test_drift_and_placement_are_not_held_against_a_kernel():
    draw, true = random.Random(0), {str(kernel): 1 + kernel / 50 for kernel in range(41)}
    names = [name for _ in range(15) for name in draw.sample(list(true), len(true))]
    places = [turn % 7 for turn in range(len(names))]
    times = [true[name] * (1 + turn % 7 / 20) * (1 + turn // 60 % 2) for turn, name in enumerate(names)]
    expected = {name: ms / true["20"] for name, ms in true.items()}
    assert own_effects(names, places, times) == pytest.approx(expected, rel=0.015)
