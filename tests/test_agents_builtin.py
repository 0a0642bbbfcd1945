from collections import Counter

import pytest
from briefs import correct, make_brief, rejected

from autokernel.agents.builtin import BuiltinCoder, BuiltinJudge
from autokernel.core.dialogue import Advice
from autokernel.core.knob import Knob


class ToyGenerator:
    """Twelve sources from 24 sets of choices, since one knob changes nothing."""

    knobs = (
        Knob(name="tile", values=("6", "4", "2"), concern="compute"),
        Knob(name="prefetch", values=("off", "on"), concern="memory"),
        Knob(name="split", values=("rows", "columns"), concern="threading"),
        Knob(name="idle", values=("a", "b"), concern="fusion"),
    )

    def source(self, choices):
        return " ".join(choices[name] for name in ("tile", "prefetch", "split"))


DEFAULTS = {"tile": "6", "prefetch": "off", "split": "rows", "idle": "a"}


@pytest.fixture
def coder():
    return BuiltinCoder(lambda _: ToyGenerator())


def generated(advice=None, **changes):
    choices = DEFAULTS | changes
    return correct(ToyGenerator().source(choices), choices=choices, advice=advice)


def children(coder, folder, parent, inspirations=()):
    tried = (generated(), parent, *inspirations)
    brief = make_brief(folder, parent=parent, inspirations=inspirations, tried=tried)
    return [coder.write(brief.model_copy(update={"seed": seed})).choices for seed in range(300)]


def test_first_draft_has_the_defaults(coder, tmp_path):
    assert coder.write(make_brief(tmp_path)).choices == DEFAULTS


def test_real_generator_gives_a_new_candidate_each_round(tmp_path):
    coder, tried = BuiltinCoder(), []
    for seed in range(6):
        draft = coder.write(make_brief(tmp_path, parent=tried[-1] if tried else None, tried=tried, seed=seed))
        assert "class ModelNew" in draft.source
        tried.append(correct(draft.source, choices=draft.choices))
    assert len({attempt.source for attempt in tried}) == 6


@pytest.mark.parametrize("has_parent", [True, False])
def test_every_source_is_written_once_and_then_none(coder, tmp_path, has_parent):
    tried = []
    for seed in range(13):
        parent = tried[0] if tried and has_parent else None
        if draft := coder.write(make_brief(tmp_path, parent=parent, tried=tried, seed=seed)):
            tried.append(correct(draft.source, choices=draft.choices))
    assert draft is None
    assert len({attempt.source for attempt in tried}) == len(tried) == 12


def test_the_seed_decides(coder, tmp_path):
    first = children(coder, tmp_path, generated())
    assert first == children(BuiltinCoder(lambda _: ToyGenerator()), tmp_path, generated())
    assert len({tuple(child.values()) for child in first}) > 3


def test_one_knob_changes_and_promising_values_lead(coder, tmp_path):
    drafts = children(coder, tmp_path, generated())
    distances = Counter(len(child.items() - DEFAULTS.items()) for child in drafts)
    assert distances == {1: 300}
    tiles = Counter(child["tile"] for child in drafts)
    assert tiles["4"] > 1.4 * tiles["2"] > 0


def test_the_judges_concern_is_favoured(coder, tmp_path):
    def prefetching(concern):
        advice = Advice(kind="optimise", finding="f", remedy="r", concern=concern)
        return sum(child["prefetch"] == "on" for child in children(coder, tmp_path, generated(advice)))

    assert prefetching("memory") > 2 * prefetching("threading")


@pytest.mark.parametrize("choices", [None, {"tile": "99", "gone": "x"}])
def test_parent_from_elsewhere_gives_valid_choices(coder, tmp_path, choices):
    for child in children(coder, tmp_path, correct("by an LLM", choices=choices)):
        assert child.keys() == DEFAULTS.keys()
        assert all(child[knob.name] in knob.values for knob in ToyGenerator.knobs)


@pytest.mark.parametrize(
    ("region", "attempt", "concern", "words"),
    [
        ({}, correct(ms=4), "compute", "25 of 100 GFLOP/s"),
        ({"bound": "memory"}, correct(ms=4), "memory", "1 GB/s: 25% of the roofline"),
        ({}, correct(ms=1.05, vector_bits=0), "fusion", "At the roofline"),
        ({}, correct(vector_bits=128), "compute", "256-bit"),
        ({}, correct(accumulators=2), "compute", "2 accumulators"),
        ({"bound": "memory"}, correct(launches=3), "fusion", "3 steps"),
        ({"floor_ms": 0.001}, correct(ms=0.02, launches=4), "fusion", "4 steps average 5 us"),
        ({"floor_ms": 0.001}, correct(ms=0.004), "threading", "4 us"),
        ({}, correct(ms=None, backend="triton"), None, "not timed"),
    ],
)
def test_judge_names_one_bottleneck(tmp_path, region, attempt, concern, words):
    advice = BuiltinJudge().advise(make_brief(tmp_path, **region), attempt)
    assert (advice.kind, advice.concern) == ("optimise", concern)
    assert words in advice.finding


@pytest.mark.parametrize(
    ("stage", "reason", "finding", "remedy"),
    [
        ("smoke", "BuildError: failed:\nk.cpp:3: error: no x\nk.cpp:9: error: no y", "no x", "first error"),
        ("smoke", "raised at line 4: NameError: no z", "no z", "first error"),
        ("shapes", "crashed (Segmentation fault)", "Segmentation fault", "index"),
        ("smoke", "did not finish within 60 s", "60 s", "never ends"),
        ("stability", "output 0 has NaN", "NaN", "maximum"),
        ("determinism", "", "determinism", "one thread"),
    ],
)
def test_judge_names_one_fault(tmp_path, stage, reason, finding, remedy):
    advice = BuiltinJudge().advise(make_brief(tmp_path), rejected(stage=stage, reason=reason))
    assert advice.kind == "repair"
    assert finding in advice.finding
    assert remedy in advice.remedy
