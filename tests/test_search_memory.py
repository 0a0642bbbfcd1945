"""The library that outlives sessions, and what `status` and `memory` show."""

import json
import subprocess
import sys
from contextlib import closing

import pytest
from made_up import REJECTED, hotspot
from search_world import LLM, World
from typer.testing import CliRunner

from autokernel.cli.main import app
from autokernel.core.progress import Progress
from autokernel.pipeline.memory import recall, remember
from autokernel.store.log import Log
from autokernel.store.memory import library_path, memories


@pytest.fixture(autouse=True)
def own_library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "données é"))


class Notes(Progress, list):
    note = list.append


def run(world, notes=None):
    recall(world.session, Notes() if notes is None else notes)
    world.run()
    remember(world.session, Notes() if notes is None else notes)
    return world


def best_of(world):
    return {name: front.best.speedup for name, front in world.ledger.fronts.items() if front.best}


def command(*words):
    result = CliRunner().invoke(app, [str(word) for word in words])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("llm", [None, LLM])
def test_a_second_run_verifies_the_winners_again_and_asks_no_llm_for_them(tmp_path, llm):
    first = run(World(tmp_path, llm=llm, candidates=40))
    winners = len(best_of(first))
    second = run(World(tmp_path, candidates=winners, seed=1))
    assert best_of(second) == best_of(first)
    assert [request.task for request in second.requests] == ["recall"] * winners


def test_a_winner_that_fails_now_is_no_elite_and_is_replaced(tmp_path):
    first = run(World(tmp_path, llm=LLM, hotspots=[hotspot("a")]))
    old = first.session.log.get(first.ledger.fronts["a"].archive.best.draft.source)
    second = World(tmp_path, hotspots=[hotspot("a")], candidates=3)
    second.examine = lambda source, _: REJECTED if source == old else second.verdict(9.5)
    assert best_of(run(second)) == {"a": 10 / 9.5}
    assert second.ledger.candidates[1].rejected
    assert [memory.recollection.winner.speedup for memory in memories()] == [10 / 9.5]


def test_a_similar_region_starts_from_the_winners_choices_and_lessons(tmp_path):
    first = run(World(tmp_path, hotspots=[hotspot("a")]))
    similar = hotspot("wider").model_copy(update={"name": "a", "flops": 4000})
    second = run(World(tmp_path, hotspots=[similar], llm=LLM, candidates=4))
    winner = first.ledger.fronts["a"].archive.best
    assert winner.number > 1 and second.ledger.candidates[1].draft.choices == winner.draft.choices
    lesson = second.ledger.fronts["wider"].recollection.lessons[0]
    assert any(lesson in prompt.user for prompt in second.prompts if prompt.role == "coder")


def test_hardware_and_back_end_are_part_of_the_key(tmp_path):
    run(World(tmp_path, candidates=8))
    moved = World(tmp_path, candidates=2)
    moved.move_to_other_hardware()
    for world in (moved, World(tmp_path, candidates=2, backend="triton")):
        assert [request.task for request in run(world).requests] == ["write", "write"]


def test_untimed_kernels_are_not_kept(tmp_path):
    run(World(tmp_path, candidates=4, backend="triton", ran="interpreted"))
    assert memories() == []


def test_the_library_is_listed_and_cleared(tmp_path):
    assert "is empty" in command("memory")
    world = run(World(tmp_path, candidates=10))
    listed = json.loads(command("memory", "--json"))["regions"]
    assert {region["region"]: region["speedup"] for region in listed} == best_of(world)
    assert "Test CPU" in command("memory")
    assert "is empty" in command("memory", "--clear")


def test_a_damaged_library_stops_no_run_and_can_be_cleared(tmp_path):
    library_path().parent.mkdir(parents=True)
    library_path().write_text("not a database" * 20)
    notes = Notes()
    assert run(World(tmp_path, candidates=3), notes).ledger.spent.candidates == 3
    assert len(notes) == 2 and all("memory --clear" in note for note in notes)
    assert CliRunner().invoke(app, ["memory"]).exit_code == 2
    assert "is empty" in command("memory", "--clear")


def test_status_shows_archive_lineage_and_tree_without_torch(tmp_path):
    world = World(tmp_path, search="mcts", llm=LLM, candidates=30)
    answer = world.answer
    world.answer = lambda prompt, number: answer(prompt, number).replace("Plan ", "[bold]Plan\\u001b ")
    with closing(Log(world.run().session.folder.log_path, create=True)) as log:
        log.append(*world.session.log.events())
    shown, front = json.loads(command("status", tmp_path, "--json"))["hotspots"][0], world.ledger.fronts["a"]
    assert [elite["number"] for elite in shown["archive"]] == [elite.number for elite in front.archive.ranked]
    numbers = [step["number"] for step in shown["lineage"]]
    assert numbers[-1] == front.archive.best.number
    assert [step["parent"] for step in shown["lineage"]] == [None, *numbers[:-1]]
    assert {tree["coder"] for tree in shown["trees"]} == {"builtin", "llm"}

    script = "import sys; sys.modules['torch'] = None; from autokernel.cli.main import main; main()"
    text = subprocess.check_output([sys.executable, "-c", script, "status", tmp_path, "--all"], text=True)
    assert all(words in text for words in ("Archive of a", f"Lineage of {numbers[-1]}", "[bold]Plan? "))
