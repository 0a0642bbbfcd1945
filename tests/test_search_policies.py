"""What sets each policy apart, and the tuner."""

import json
import random

import pytest
from made_up import REJECTED, correct, hotspot, profile
from search_world import LLM, ToySpace, World, llm_kernel

from autokernel.agents.tuner import next_setting, tunables_of, with_setting
from autokernel.core.errors import SetupError
from autokernel.core.events import Counted, Generated, Proposed
from autokernel.core.measurement import Counters, KernelCounters
from autokernel.core.plan import Aim, Insert, Move, Prune, Update
from autokernel.search.archive import cell_of
from autokernel.search.bandit import Bandit
from autokernel.search.candidate import Candidate
from autokernel.search.choice import timed_elites
from autokernel.search.effects import Effects, SharedEffects
from autokernel.search.map_elites import MIGRATION, MapElites
from autokernel.search.mcts import Mcts
from autokernel.search.policy import Ground
from autokernel.search.traits import traits_of

MOVES = tuple(Move(name=name, text=name, concern=name) for name in ("compute", "memory", "threading"))


class Bench:
    """One policy for an LLM, fed by hand, after a built-in starter of 5 ms."""

    def __init__(self, kind, moves=MOVES, starter_ms=5, **region):
        self.ground = Ground(
            hotspot("a", **region), profile().ceilings, Effects(SharedEffects()), moves=moves
        )
        self.policy, self.done = kind(self.ground, "llm"), {}
        self.finish(Proposed(number=1, hotspot="a", pair="builtin"), correct(starter_ms))

    def next(self, seed=0):
        number = len(self.done) + 1
        lineage = self.policy.propose(number, random.Random(seed))
        return Proposed(number=number, hotspot="a", pair="llm", **lineage._asdict())

    def finish(self, request, evaluation):
        if request.pair == "llm":
            self.policy.opened(request)
        draft = Generated(number=request.number, source=str(request.number))
        candidate = self.done[request.number] = Candidate(request, draft, "cpp", evaluation=evaluation)
        if request.parent:
            candidate.descend_from(self.done[request.parent])
        self.policy.record(candidate)
        return request


def plan(intention, under="root", gain=0.5):
    return Insert(under=under, intention=intention, gain=gain, difficulty=0.3, confidence=0.9)


TRITON = """
import triton
import triton.language as tl
@triton.jit
def {name}(x):
    '''{comment}'''
    for {index} in range(4):  # {comment}
        x = tl.dot(x, x)
CPP = '''// {comment}
AK_STEP({name}) {{ /* {comment} */ int {index}; }}'''
"""


def test_comments_and_names_move_no_kernel_to_another_cell():
    plain = TRITON.format(name="kernel", index="i", comment="")
    worded = TRITON.format(
        name="num_programs", index="dynamic", comment="ak::serial gridDim.x tl.num_programs"
    )
    assert traits_of(plain) == traits_of(worded) == ("a loop", "matrix products")
    assert "dynamic sharing" in traits_of(plain.replace("int i;", "ak::for_each<ak::dynamic>(step);"))
    assert traits_of("def (") == ()


def test_islands_keep_their_own_elites_until_the_best_migrates():
    bench = Bench(MapElites)
    native = Proposed(number=2, hotspot="a", pair="llm", parent=1, aim=Aim(island=0))
    bench.finish(native, correct(2))
    assert [island.best.number for island in bench.policy.islands] == [2, 1]
    while len(bench.done) < MIGRATION:
        bench.finish(bench.next(), REJECTED)
    assert [island.best.number for island in bench.policy.islands] == [2, 2]


def test_other_cells_inspire_and_hints_point_at_empty_ones():
    bench = Bench(MapElites)
    assert any("8 or more accumulators" in hint for seed in range(20) for hint in bench.next(seed).aim.hints)
    bench.finish(Proposed(number=2, hotspot="a", pair="builtin", parent=1), correct(5, accumulators=8))
    requests = [bench.next(seed) for seed in range(40)]
    assert {(request.parent, request.inspirations) for request in requests} == {(1, (2,)), (2, (1,))}
    assert not any("8 or more" in hint for r in requests if r.parent == 1 for hint in r.aim.hints)
    assert cell_of(bench.done[1]) != cell_of(bench.done[2])


def test_guidance_is_rewritten_reaches_the_coder_and_is_scored(tmp_path):
    world = World(tmp_path, search="map-elites", llm=LLM, candidates=30).run()
    _, evolved, *_ = world.ledger.guidance.entries
    under_it = [c for c in world.ledger.candidates.values() if c.request.aim.guidance == 1]
    assert any(evolved.text in prompt.user for prompt in world.prompts if prompt.role == "coder")
    assert (evolved.uses, evolved.rewards) == (len(under_it), sum(c.reward for c in under_it))


@pytest.mark.parametrize("first_attempt", [REJECTED, correct(5.5)])
def test_a_good_plan_survives_a_bad_first_attempt(first_attempt):
    bench = Bench(Mcts)
    bench.policy.revise(9, [plan("Fuse")])
    assert bench.finish(bench.next(), first_attempt).aim.intention == "Fuse"
    assert bench.finish(bench.next(), correct(3)).aim.intention == "Fuse"
    assert (bench.next().parent, bench.next().aim.under) == (3, "p9.1")


def test_a_plan_that_keeps_failing_is_given_up():
    bench = Bench(Mcts)
    bench.policy.revise(9, [plan("Fuse")])
    tried = [bench.finish(bench.next(), REJECTED).aim.intention for _ in range(12)]
    assert 2 <= tried.count("Fuse") <= 5
    assert {move.text for move in MOVES} <= set(tried)


def test_open_requests_spread_over_the_tree():
    bench = Bench(Mcts)
    first = bench.ground.open[2] = bench.next()
    bench.policy.opened(first)
    assert bench.policy.propose(3, random.Random(0)).aim.intention != first.aim.intention


def test_every_edit_of_the_tree_is_validated():
    bench = Bench(Mcts, moves=())
    policy = bench.policy
    assert policy.revise(9, [plan(f"Plan {n}", gain=1 - n / 10) for n in range(5)])
    assert [node.id for node in policy.outline()] == ["root", "p9.1", "p9.2", "p9.3"]
    bench.finish(bench.next(), correct(4))
    assert policy.revise(10, [Prune(node="p9.2"), Update(node="p9.3", gain=0.01)])
    before = policy.outline()
    invalid = [
        *(Prune(node=name) for name in ("root", "p9.1", "nowhere")),
        *(Update(node=name, gain=3) for name in ("root", "p9.2", "nowhere")),
        *(plan("New", under=name) for name in ("p9.2", "nowhere")),
        plan("PLAN 0"),
    ]
    assert not policy.revise(11, invalid)
    assert policy.outline() == before
    assert [(node.pruned, node.gain) for node in before[2:]] == [(True, 0.9), (False, 0.01)]


def test_the_planner_revises_after_results_and_its_plans_reach_the_coder(tmp_path):
    world = World(tmp_path, search="mcts", llm=LLM, hotspots=[hotspot("a")], candidates=12).run()
    planned = [r.aim.intention for r in world.requests if (r.aim.intention or "").startswith("Plan ")]
    assert planned and any(planned[0] in prompt.user for prompt in world.prompts if prompt.role == "coder")
    assert planned[0] in [prompt.user for prompt in world.prompts if prompt.role == "planner"][-1]


@pytest.mark.parametrize("reply", ["No.", json.dumps({"edits": [{"edit": "insert", "gain": "much"}, 7]})])
def test_a_planner_that_gives_nothing_is_asked_less_and_less(tmp_path, reply):
    world = World(tmp_path, search="mcts", llm=LLM, hotspots=[hotspot("a")], candidates=30)
    speeds = iter(range(40))
    world.examine = lambda *_: world.verdict(9 * 0.95 ** next(speeds))
    world.answer = lambda prompt, number: reply if prompt.role == "planner" else llm_kernel(number)
    tasks = [request.task for request in world.run().requests if request.pair == "llm"]
    assert tasks.count("write") >= 15 and 1 <= tasks.count("plan") <= 4


def test_the_bandit_pulls_the_arm_that_pays():
    bench, ms, pulls = Bench(Bandit), 5, []
    for _ in range(20):
        request = bench.next()
        ms *= 0.9 if request.aim.move == "threading" else 1
        pulls.append(bench.finish(request, correct(ms)).aim.move)
    assert pulls[0] == "compute" and pulls[-10:].count("threading") >= 8


def test_the_bandit_masks_what_is_saturated():
    def pulled(bench):
        return {bench.finish(bench.next(), REJECTED).aim.move for _ in range(12)}

    assert pulled(Bench(Bandit)) == {"compute", "memory", "threading"}
    assert pulled(Bench(Bandit, starter_ms=1.2e-5)) == {"memory", "threading"}  # 83% of the peak FLOP/s
    assert pulled(Bench(Bandit, moves=MOVES[:1], starter_ms=1.2e-5)) == {"compute"}
    counted = Bench(Bandit)
    metrics = {"gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed": 88}
    counted.ground.counters["1"] = Counters(launches=(KernelCounters(name="k", metrics=metrics),))
    assert pulled(counted) == {"compute", "threading"}


def test_counters_reach_the_judge_only_after_the_structure_has_settled(tmp_path):
    world = World(tmp_path, search="refine", llm=LLM, hotspots=[hotspot("a")], candidates=5)
    world.examine = lambda source, _: world.verdict(3 if "ModelNew" in source else 5)
    counters = Counters(
        launches=(KernelCounters(name="counted_kernel", metrics={"gpu__time_duration.sum": 5}),)
    )

    def count():
        for candidate in world.ledger.candidates.values():
            world.session.record(Counted(hotspot="a", source=candidate.draft.source, counters=counters))

    world.run(after_event=count)
    first, *later = ["counted_kernel" in prompt.user for prompt in world.prompts if prompt.role == "judge"]
    assert not first and later and all(later)


def test_declared_constants_are_tuned_without_the_llm_and_within_the_cap(tmp_path):
    world = World(
        tmp_path, start_from=llm_kernel("mine", tunable=True), hotspots=[hotspot("a")], candidates=5
    )
    world.examine = lambda source, _: (
        REJECTED if "BLOCK = 128" in source else world.verdict(2 if "BLOCK = 64" in source else 5)
    )
    tasks = [request.task for request in world.run().requests]
    assert (tasks[0], tasks.count("tune"), len(tasks), world.prompts) == ("given", 3, 5, [])
    best = world.session.log.get(world.ledger.fronts["a"].archive.best.draft.source)
    assert best == llm_kernel("mine", tunable=True).replace("BLOCK = 32", "BLOCK = 64")


def test_the_llm_builds_on_the_users_kernel_and_mends_it_first(tmp_path):
    world = World(tmp_path, start_from=llm_kernel("mine"), llm=LLM, hotspots=[hotspot("a")], candidates=3)
    world.examine = lambda source, _: REJECTED if "mine" in source else world.verdict(5)
    world.run(width=1)
    assert [(r.task, r.parent) for r in world.requests if r.gives_candidate] == [
        ("given", None),
        ("repair", 1),
        ("write", 2),
    ]


def test_a_setting_changes_only_its_constants():
    source = "\ufeffA = 1; é = 'ü'; B: int = 2\r\nC = 'x'\r\n"
    source += "TUNABLE = {'A': [8, 1.5], 'B': (2, 4), 'C': [1], 'D': [1]}"
    assert tunables_of(source) == {"A": (1, 8), "B": (2, 4)}
    assert with_setting(source, {"A": 8, "B": 4}) == source.replace("A = 1", "A = 8").replace("= 2", "= 4")
    assert tunables_of("TUNABLE = compute()") is tunables_of("def (") is None


def test_the_tuner_tries_each_setting_once():
    tunables, tried = {"A": (2, 1, 4), "B": (8, 16)}, {(2, 8): 1.0}
    while setting := next_setting(tunables, tried, seed=len(tried)):
        assert setting not in tried
        tried[setting] = setting[0] / setting[1]
    assert len(tried) == 6


def test_another_elite_can_be_chosen(tmp_path):
    ledger = World(tmp_path, candidates=60).run().ledger
    elites = timed_elites(ledger)
    runner_up, block = elites["a"][1], elites["ab"][0]
    assert timed_elites(ledger, [runner_up.number]) == {"a": [runner_up], "b": elites["b"]}
    rejected = next(number for number, candidate in ledger.candidates.items() if candidate.rejected)
    for chosen in (
        [rejected],
        [999],
        [runner_up.number, block.number],
        [runner_up.number, elites["a"][0].number],
    ):
        with pytest.raises(SetupError, match=str(chosen[0])):
            timed_elites(ledger, chosen)


def test_a_huge_generated_kernel_stays_out_of_the_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(ToySpace, "source", lambda _, choices: f"# unrolled {choices}\n" * 2000)
    world = World(tmp_path, llm=LLM, hotspots=[hotspot("a")], candidates=3)
    world.examine = lambda source, _: world.verdict(5)
    assert world.run().requests[1].parent == 1
    assert world.prompts[0].role == "coder" and "unrolled" not in world.prompts[0].user
