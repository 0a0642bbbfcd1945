import pytest
from made_up import REJECTED, correct, hotspot, profile

from autokernel.core.errors import SetupError
from autokernel.core.events import Budget, Budgeted, Declined, Evaluated, Generated, Profiled, Proposed
from autokernel.core.settings import Settings
from autokernel.search.budget import Spent, first_limits, raised_limits, require_sensible
from autokernel.search.front import PLATEAU
from autokernel.search.scheduler import Scheduler


class Run:
    """A search whose outcomes come from a function of the request."""

    def __init__(self, *hotspots, candidates=None, minutes=None, **settings):
        self.settings = Settings(model_path="model.py", **settings)
        self.scheduler = Scheduler(self.settings)
        self.events = []
        self.apply(Budgeted(limits=Budget(candidates=candidates, minutes=minutes)))
        self.apply(Profiled(profile=profile(*hotspots), patched_model=""))

    def apply(self, event):
        self.events.append(event)
        self.scheduler.apply(event)

    def play(self, outcome, seconds=lambda request: 1.0):
        while request := self.scheduler.propose():
            self.apply(request)
            result = outcome(request)
            if isinstance(result, str):
                self.apply(Declined(number=request.number, cause=result, reason=result))
            else:
                self.apply(Generated(number=request.number, source=str(request.number)))
                self.apply(Evaluated(number=request.number, evaluation=result, seconds=seconds(request)))
        return self

    @property
    def requests(self):
        return [event for event in self.events if isinstance(event, Proposed)]

    @property
    def order(self):
        return [request.hotspot for request in self.requests]


def test_a_cell_keeps_its_highest_paired_speedup():
    results = iter([correct(5), correct(6, reference_ms=30), correct(4), correct(9, accumulators=16)])
    front = Run(hotspot("a"), candidates=4).play(lambda _: next(results)).scheduler.ledger.fronts["a"]
    assert [entry.number for entry in front.archive.ranked] == [2, 4]


def test_untimed_candidates_fill_cells_and_have_no_speedup():
    run = Run(hotspot("a"), candidates=3).play(lambda r: correct(None, accumulators=4**r.number))
    front = run.scheduler.ledger.fronts["a"]
    assert (front.correct, len(front.archive.ranked), front.best) == (3, 3, None)


def test_every_fine_hotspot_starts_before_any_is_tuned():
    tiny = hotspot("tiny", eager_ms=0.01, floor_ms=0.001)
    run = Run(hotspot("layer", parts=("big", "tiny"), calls=9), tiny, hotspot("big", calls=9), candidates=3)
    assert run.play(lambda r: correct(5 if r.hotspot == "big" else 0.005)).order == ["big", "tiny", "big"]


def test_a_coarse_hotspot_has_nothing_to_gain_over_parts_at_its_floor():
    hotspots = hotspot("ab", parts=("a", "a"), eager_ms=90, floor_ms=2), hotspot("a"), hotspot("b")
    run = Run(*hotspots, candidates=5).play(lambda r: correct(1 if r.hotspot == "a" else 3))
    assert run.order == ["a", "b", "b", "b", "b"]


def test_costly_tries_count_against_a_hotspot():
    run = Run(hotspot("slow", calls=2), hotspot("quick"), hotspot("other"), candidates=12)
    run.play(lambda _: correct(5), lambda r: 50.0 if r.hotspot == "slow" else 1.0)
    assert run.order.count("slow") < run.order.count("quick")


def test_the_search_moves_on_and_added_budget_reopens_only_plateaus():
    outcomes = {"roofline": correct(1.05), "plateau": correct(5), "odd": "unsupported"}
    run = Run(*map(hotspot, outcomes)).play(lambda r: outcomes[r.hotspot])
    assert [run.order.count(name) for name in outcomes] == [1, 1 + PLATEAU["builtin"], 1]
    assert run.scheduler.why_over() == "no hotspot has more to try"
    before = len(run.order)
    run.apply(Budgeted(limits=Budget(minutes=9)))
    assert set(run.play(lambda r: outcomes[r.hotspot]).order[before:]) == {"plateau"}


def test_minutes_end_the_search():
    run = Run(hotspot("a"), minutes=1).play(lambda _: correct(5), lambda _: 25.0)
    assert len(run.requests) == 3
    assert "--minutes" in run.scheduler.why_over()


@pytest.mark.parametrize("cap", range(1, 9))
def test_the_llm_gets_most_turns_and_starts_at_the_top(cap):
    hotspots = [hotspot(f"h{rank}", floor_ms=1 + rank / 10) for rank in range(9)]
    requests = Run(*hotspots, candidates=cap, llm="x/y").play(lambda _: correct(5)).requests
    turns = [request for request in requests if request.pair == "llm"]
    assert len(turns) > cap / 2
    assert turns[0].hotspot == "h0"
    assert turns[0].parent == (1 if cap > 2 else None)


def test_the_llm_gets_what_the_generator_cannot_write_and_two_repairs():
    run = Run(hotspot("a"), candidates=4, llm="x/y")
    run.play(lambda r: REJECTED if r.pair == "llm" else "unsupported")
    assert [(r.number, r.parent) for r in run.requests[1:]] == [(2, None), (3, 2), (4, 3), (5, None)]


def test_on_a_gpu_a_block_gets_a_kernel_before_a_second_language_is_tried():
    hotspots = hotspot("a", calls=9), hotspot("b"), hotspot("ab", parts=("a", "b"))
    run = Run(*hotspots, candidates=5, backend="triton", further_backends=("cuda",))
    run.play(lambda _: correct(5))
    assert [(each.hotspot, each.backend) for each in run.requests] == [
        *((name, "triton") for name in ("a", "b", "ab")),
        *((name, "cuda") for name in ("a", "b")),
    ]


def test_without_dollars_only_the_starters_are_finished():
    run = Run(hotspot("a"), hotspot("b"), llm="x/y").play(
        lambda r: "dollars" if r.pair == "llm" else correct(5)
    )
    assert [(r.hotspot, r.pair) for r in run.requests] == [("a", "builtin"), ("a", "llm"), ("b", "builtin")]
    assert "--dollars" in run.scheduler.why_over()


def test_default_limits():
    assert first_limits(Budget(), paid=False) == Budget(minutes=5)
    assert first_limits(Budget(candidates=3), paid=True) == Budget(candidates=3, dollars=5)


@pytest.mark.parametrize(
    ("limits", "given", "expected"),
    [
        (Budget(candidates=9), Budget(candidates=2), Budget(candidates=11)),
        (Budget(minutes=2), Budget(minutes=1), Budget(minutes=4)),
        (Budget(minutes=2), Budget(candidates=2), Budget(candidates=6)),
        (Budget(minutes=5), Budget(candidates=2), Budget(minutes=5, candidates=6)),
        (Budget(candidates=4, dollars=1), Budget(minutes=1), Budget(minutes=4, dollars=1)),
        (Budget(minutes=2, dollars=1), Budget(dollars=2), Budget(minutes=2, dollars=3)),
    ],
)
def test_budgets_are_added(limits, given, expected):
    assert raised_limits(limits, Spent(minutes=3, dollars=1, candidates=4), given) == expected


@pytest.mark.parametrize("amount", [0, -1, float("nan"), float("inf")])
def test_nonsense_budgets_are_refused(amount):
    with pytest.raises(SetupError, match="--minutes"):
        require_sensible(Budget(minutes=amount))
