"""What every policy promises, with either pair."""

import json
from collections import Counter
from pathlib import Path

import pytest
from search_world import LLM, World, state_of

from autokernel.bench.search.playing import ScratchLog
from autokernel.core import events
from autokernel.core.events import Budget, Budgeted
from autokernel.pipeline.session import Session
from autokernel.pipeline.status import describe
from autokernel.search.choice import timed_elites
from autokernel.search.policies import POLICIES
from autokernel.store.folder import SessionFolder

every_policy = pytest.mark.parametrize("search", POLICIES)
every_pair = pytest.mark.parametrize("llm", [None, LLM])
GPU = {"backend": "triton", "further_backends": ("cuda",)}


@every_policy
@every_pair
def test_every_prefix_of_the_log_replays_to_the_live_state(tmp_path, search, llm):
    world, live = World(tmp_path, search=search, llm=llm, candidates=20), {}

    def note():
        live[len(world.session.log.events())] = state_of(world.session)

    world.run(width=3, after_event=note)
    stored = [type(e).model_validate_json(e.model_dump_json()) for e in world.session.log.events()]
    assert len(live) > 60
    for length, state in live.items():
        assert state_of(Session(world.session.folder, ScratchLog(*stored[:length]))) == state


@every_policy
@every_pair
@pytest.mark.parametrize("cap", [1, 2, 13])
def test_the_cap_holds_with_many_requests_open(tmp_path, search, llm, cap):
    world = World(tmp_path, search=search, llm=llm, candidates=cap).run(width=8)
    assert world.ledger.spent.candidates == sum(request.gives_candidate for request in world.requests) == cap


@every_policy
@every_pair
def test_results_may_arrive_in_any_order(tmp_path, search, llm):
    ledger = World(tmp_path, search=search, llm=llm).run(width=6).ledger
    assert list(ledger.candidates) != sorted(ledger.candidates)
    assert (len(ledger.candidates), ledger.open) == (24, {})
    for front in ledger.fronts.values():
        assert len(front.by_source) == len(front.candidates)  # nothing was written twice
        fastest = max((candidate.fitness for candidate in front.candidates), default=0)
        assert (front.best.speedup if front.best else 0) == fastest


@every_policy
@every_pair
def test_the_unit_of_time_changes_no_choice(tmp_path, search, llm):
    usual, slow = (World(tmp_path, search=search, llm=llm, scale=scale).run(width=2) for scale in (1, 1000))
    assert usual.requests == slow.requests
    assert [c.draft for c in usual.ledger.candidates.values()] == [
        c.draft.model_copy(update={"seconds": c.draft.seconds / 1000})
        for c in slow.ledger.candidates.values()
    ]


@every_policy
@every_pair
def test_a_failed_candidate_is_no_elite_and_only_a_repair_builds_on_it(tmp_path, search, llm):
    world = World(tmp_path, search=search, llm=llm).run(width=2)
    failed = {number for number, candidate in world.ledger.candidates.items() if candidate.rejected}
    used = {n for r in world.requests if r.task != "repair" for n in (r.parent, *r.inspirations)}
    holders = [
        holder for front in world.ledger.fronts.values() for holder in (front, *front.policies.values())
    ]
    elites = {elite.number for holder in holders for elite in holder.archive.ranked}
    assert failed and elites and used - {None}
    assert failed.isdisjoint(used | elites)


@every_policy
@every_pair
@pytest.mark.parametrize("ran", ["interpreted", "compiled"])
def test_untimed_kernels_are_built_on_and_get_their_times_on_other_hardware(tmp_path, search, llm, ran):
    world = World(tmp_path, search=search, llm=llm, ran=ran, candidates=16, **GPU).run(width=2)
    ledger, before = world.ledger, describe(world.session, running=False)
    assert {candidate.backend for candidate in ledger.candidates.values()} == {"triton", "cuda"}
    built_on = [r for r in world.requests if r.parent and r.task == "write"]
    assert ("llm" if llm else "builtin") in {request.pair for request in built_on}
    assert all(ledger.candidates[request.parent].backend == request.backend for request in built_on)
    assert not timed_elites(ledger) and not any(h.best_speedup for h in before.hotspots)
    assert any(h.correct or h.cells for h in before.hotspots) == (ran == "interpreted")

    world.move_to_other_hardware()
    assert ledger.spent.candidates == 16
    assert {"a", "b"} <= timed_elites(ledger).keys()
    world.session.record(Budgeted(limits=Budget(candidates=24)))
    assert world.run(width=2).ledger.spent.candidates == 24


@every_policy
def test_other_work_goes_on_while_a_request_stays_open(tmp_path, search):
    world = World(tmp_path, search=search, llm="external", candidates=14)

    def is_first_for_the_llm(request):
        return request == next((r for r in world.requests if r.pair == "llm"), None)

    world.run(width=2, held=is_first_for_the_llm)
    assert (world.ledger.spent.candidates, len(world.ledger.open)) == (13, 1)
    assert world.run().ledger.spent.candidates == 14


@every_policy
def test_the_llm_starts_from_a_built_in_kernel_and_gets_most_turns(tmp_path, search):
    world = World(tmp_path, search=search, llm=LLM, candidates=11)
    world.examine = lambda source, backend: world.verdict(5)
    first = next(request for request in world.run(width=4).requests if request.pair == "llm")
    assert world.ledger.candidates[first.parent].request.pair == "builtin"
    assert Counter(c.request.pair for c in world.ledger.candidates.values())["llm"] >= 6


@every_policy
def test_a_log_of_the_first_format_replays_whole_and_goes_on(tmp_path, search):
    recorded = json.loads((Path(__file__).parent / "search_files" / "format1.json").read_text())
    recorded["events"][0][1]["settings"]["search"] = search
    log = ScratchLog(*(getattr(events, kind).model_validate(body) for kind, body in recorded["events"]))
    session = Session(SessionFolder(tmp_path), log)
    status = describe(session, running=False)
    assert vars(status.spent) == pytest.approx(recorded["spent"])
    assert [[h.candidates, h.correct, h.cells, h.best_speedup] for h in status.hotspots] == recorded[
        "hotspots"
    ]
    session.record(Budgeted(limits=Budget(candidates=99)))
    assert session.scheduler.propose().number == recorded["requests"] + 1


@every_policy
def test_the_seed_changes_the_choices(tmp_path, search):
    ledgers = (World(tmp_path, search=search, seed=seed).run().ledger for seed in (1, 1, 2))
    first, same, other = ([c.draft.source for c in ledger.candidates.values()] for ledger in ledgers)
    assert first == same != other
