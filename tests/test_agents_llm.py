import contextlib
import json
import re

import pytest
import torch
from briefs import PROBLEM, correct, make_brief, rejected
from hypothesis import given, settings
from hypothesis import strategies as st

from autokernel import playbooks
from autokernel.agents.builtin import BuiltinJudge
from autokernel.agents.edits import UnusableReplyError
from autokernel.agents.llm_pair import Critique, LlmCoder, LlmJudge
from autokernel.agents.parsing import find_object, find_source
from autokernel.agents.prompting import coder_prompts, judge_prompts
from autokernel.agents.tuner import tunables_of
from autokernel.core.dialogue import Advice, OverBudgetError, PromptTooLongError, Reply
from autokernel.core.errors import UnsupportedError
from autokernel.core.measurement import Counters, KernelCounters
from autokernel.harness.compare import compare

FILE = "import torch\n\n\nclass ModelNew(torch.nn.Module):\n    pass\n"
OLD_FILE = FILE.replace("pass", "old = True")
FILE_WITH_FENCES = FILE + 'NOTE = """\n```python\nimport x\nclass ModelNew: ...\n```\n"""\n'
BROKEN_FILE = FILE + "def (:\n"
VERDICT = {"finding": "Line 3 reads x[i + 1] in {k}.", "remedy": "Read x[i].", "concern": "memory"}


def reply(text, cut_off=False):
    return Reply(text=text, dollars=0, input_tokens=1, output_tokens=1, cut_off=cut_off)


class Script:
    def __init__(self, text, cut_off=False):
        self.reply = reply(text, cut_off)

    def __call__(self, prompt):
        self.prompt = prompt
        return self.reply


def block(code, language="python", fence="```"):
    return f"{fence}{language}\n{code}{fence}\n"


REPLIES = {
    "prose around": (f"Here it is:\n\n{block(FILE)}\nIt's 9x faster.", FILE),
    "no language": (block(FILE, ""), FILE),
    "tildes": (block(FILE, fence="~~~"), FILE),
    "CRLF": (block(FILE).replace("\n", "\r\n"), FILE),
    "in a list": ("1. The file:\n" + "".join(f"   {line}\n" for line in block(FILE).splitlines()), FILE),
    "other blocks": (block("int x;\n", "cpp") + block(FILE) + block("ModelNew()(x)\n"), FILE),
    "old, then new": (block(OLD_FILE) + "becomes\n" + block(FILE), FILE),
    "excerpt after": (block(FILE) + "Note:\n" + block("class ModelNew:\n    ...\n"), FILE),
    "fences in a string": (block(FILE_WITH_FENCES) + "Run:\n" + block("ls\n", "sh"), FILE_WITH_FENCES),
    "longer fence": (block(FILE_WITH_FENCES, fence="````"), FILE_WITH_FENCES),
    "never closed": (f"```python\n{FILE}", FILE),
    "bare": (FILE_WITH_FENCES, FILE_WITH_FENCES),
    "syntax error": (block(BROKEN_FILE), BROKEN_FILE),
    "after reasoning": (f"<think>\n```python\n{OLD_FILE}</think>\n{block(FILE)}", FILE),
    "after reasoning that the template opened": (f"```python\n{OLD_FILE}</think>\n{block(FILE)}", FILE),
}


@pytest.mark.parametrize("case", REPLIES)
def test_coder_finds_the_file(tmp_path, case):
    text, expected = REPLIES[case]
    draft = LlmCoder(Script(text)).write(make_brief(tmp_path))
    assert (draft.source, draft.choices) == (expected, None)


def test_whole_file_survives_a_cut_in_the_prose_after_it():
    assert find_source(reply(block(FILE) + "This is fast becau", cut_off=True)) == FILE


@pytest.mark.parametrize(
    ("text", "cut_off", "words"),
    [
        ("", False, "empty"),
        ("I can't help with that.", False, "no fenced Python block"),
        (block("x = 1\n"), False, "defines ModelNew"),
        (f"```python\n{FILE}", True, "cut off"),
        (f"<think>\n{block(FILE)}", True, "cut off"),
    ],
)
def test_reply_without_a_file_becomes_a_candidate_that_says_why(tmp_path, text, cut_off, words):
    script = Script(text, cut_off)
    draft = LlmCoder(script).write(make_brief(tmp_path))
    assert draft.source == ""
    assert words in draft.fault
    assert draft.fault in script.prompt.user


PIECES = ["```", "```python", "\n", '"""', "\0", "\\", "{", '{"', "}", "<think>", FILE, json.dumps(VERDICT)]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join), st.booleans())
def test_no_reply_breaks_the_parsers(text, cut_off):
    with contextlib.suppress(UnusableReplyError):
        assert "ModelNew" in find_source(reply(text, cut_off))
    verdict = find_object(reply(text, cut_off), Critique)
    assert verdict is None or verdict.finding == VERDICT["finding"]


def test_coder_is_told_everything_in_the_brief(tmp_path):
    advice = Advice(kind="optimise", finding="Loads dominate.", remedy="Widen the tile.")
    parent = correct("parent = '{{ 7 * 7 }} ```'", ms=4, choices={"tile": "6x2"}, advice=advice)
    failed = rejected("# Unroll by 3\nsecret_sauce = 1", stage="shapes", reason="the tail\nis wrong")
    brief = make_brief(tmp_path, parent=parent, inspirations=[correct("muse = 1")], tried=[parent, failed])
    script = Script(block(FILE))
    LlmCoder(script).write(brief)
    assert script.prompt.role == "coder"
    assert playbooks.contract("cpp").strip() in script.prompt.system
    for words in [
        PROBLEM,
        "Test CPU",
        "100 GFLOP/s, 10 GB/s",
        block(parent.source + "\n", fence="````"),
        "25 GFLOP/s and 1 GB/s: 25% of the roofline",
        "Widen the tile.",
        "muse = 1",
        "- Generated with tile=6x2: correct, 4 ms, 1.25x the speed of eager.\n",
        '- Written as "Unroll by 3": rejected at the shapes stage. the tail is wrong\n',
    ]:
        assert words in script.prompt.user
    assert "secret_sauce" not in script.prompt.user


def test_long_history_and_long_errors_keep_the_prompt_short(tmp_path):
    parent = rejected("x", reason="first error" + " noise" * 50_000 + " last error")
    script = Script("")
    LlmCoder(script).write(make_brief(tmp_path, parent=parent, tried=[parent] * 500))
    assert len(script.prompt.user) < 55_000
    assert "460 earlier attempts" in script.prompt.user
    assert "Repair the candidate" in script.prompt.user


def test_untimed_candidate_is_given_no_speed(tmp_path):
    script = Script("")
    LlmJudge(script).advise(make_brief(tmp_path), correct(ms=None, backend="triton"))
    assert "not timed" in script.prompt.user
    assert "achieves" not in script.prompt.user


@pytest.mark.parametrize("wrapping", ["%s", 'Sure {"a": 1}:\n```json\n%s\n```\nDone {', '{"verdict": %s}'])
def test_judge_names_a_bottleneck(tmp_path, wrapping):
    script = Script(wrapping % json.dumps(VERDICT))
    advice = LlmJudge(script).advise(make_brief(tmp_path), correct("the_source = 1"))
    assert advice == Advice(kind="optimise", **VERDICT)
    assert script.prompt.role == "judge"
    assert "the_source = 1" in script.prompt.user
    assert "one bottleneck" in script.prompt.user


def test_judge_cannot_call_a_rejected_candidate_correct(tmp_path):
    script = Script(json.dumps(VERDICT | {"kind": "optimise", "accepted": True}))
    advice = LlmJudge(script).advise(make_brief(tmp_path), rejected(reason="row 7 differs"))
    assert (advice.kind, advice.finding, advice.concern) == ("repair", VERDICT["finding"], None)
    assert "row 7 differs" in script.prompt.user
    assert "one fault" in script.prompt.user


def test_unknown_concern_costs_only_the_concern():
    verdict = find_object(reply(json.dumps(VERDICT | {"concern": ["vibes"]})), Critique)
    assert (verdict.remedy, verdict.concern) == (VERDICT["remedy"], None)


@pytest.mark.parametrize(("text", "cut_off"), [(block(FILE), False), ("", False), ('{"finding": "Th', True)])
def test_answer_without_a_verdict_falls_back_on_the_rules(tmp_path, text, cut_off):
    brief, attempt = make_brief(tmp_path), correct()
    assert LlmJudge(Script(text, cut_off)).advise(brief, attempt) == BuiltinJudge().advise(brief, attempt)


class Replies:
    """Gives each of its replies once, and turns down prompts of more than `room` characters."""

    def __init__(self, *replies, room=10**6, error=PromptTooLongError):
        self.replies, self.room, self.error, self.prompts = list(replies), room, error, []

    def __call__(self, prompt):
        if len(prompt.system + prompt.user) > self.room:
            raise self.error("too much")
        self.prompts.append(prompt)
        answer = self.replies.pop(0)
        return reply(answer) if isinstance(answer, str) else answer


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n"


PARENT = "# Old idea\nimport torch\nA = 1\nB = 2\nif A:\n    B = 2\n"


@pytest.mark.parametrize("wrap", [str, block, lambda text: text.replace("\n", "\r\n")])
def test_edits_apply_in_order_and_name_the_idea(tmp_path, wrap):
    edits = edit("A = 1\n", "A = 3\nC = 4\n") + edit("C = 4\n", "") + edit("    B = 2\n", "    B = 5\n")
    script = Script("**Idea:** Go faster.\n" + wrap(edits))
    draft = LlmCoder(script).write(make_brief(tmp_path, parent=correct(PARENT)))
    assert draft.source == "# Go faster.\nimport torch\nA = 3\nB = 2\nif A:\n    B = 5\n"


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (edit("A = 1\n", "A = 2\n") + edit("Z = 1\n", ""), "edit 2 matches nothing"),
        (edit("  B = 2\n", ""), "matches 2 places"),
        (edit("A = 1\n", "A = 1\n"), "change nothing"),
        ("<<<<<<< SEARCH\nA = 1\n", "lacks its"),
        (reply(edit("A = 1\n", "A = 2\n"), cut_off=True), "cut off"),
        (reply(block(FILE)).model_copy(update={"refused": True}), "refused"),
    ],
    ids=range(6),
)
def test_unusable_reply_is_asked_for_again(tmp_path, bad, words):
    ask = Replies(bad, block(FILE))
    assert LlmCoder(ask).write(make_brief(tmp_path, parent=correct(PARENT))).source == FILE
    assert [words in prompt.user for prompt in ask.prompts] == [False, True]


def test_coder_gets_the_searchs_wishes_and_the_lines_to_change(tmp_path):
    advice = Advice(kind="optimise", finding="It takes 2.345 ms.", remedy="Change A.", lines=((3, 3),))
    wishes = {
        "intention": "Fuse it.",
        "hints": ["prefetching"],
        "guidance": "Be bold.",
        "lessons": ["6x4 won."],
    }
    brief = make_brief(
        tmp_path, parent=correct(PARENT, advice=advice), siblings=[correct("# Unroll\n")], **wishes
    )
    user = next(coder_prompts(brief)).user
    for words in ["2.345 ms", "3| A = 1\n```", "Fuse it.", "prefetching", "Be bold.", "6x4 won.", '"Unroll"']:
        assert words in user
    assert "Keep its signature" not in user
    own = brief.model_copy(update={"keeps_signature": True})
    assert all("Keep its signature" in each.user and PARENT in each.user for each in coder_prompts(own))


@pytest.mark.parametrize("backend", ["cpp", "triton", "cuda"])
def test_system_prompt_can_be_cached_and_teaches_the_tuners_format(tmp_path, backend):
    plain = make_brief(tmp_path).model_copy(update={"backend": backend})
    busy = plain.model_copy(update={"parent": rejected("x"), "intention": "Fuse it.", "guidance": "Be bold."})
    system = next(coder_prompts(plain)).system
    assert system == next(coder_prompts(busy)).system
    assert tunables_of(re.findall(r"```python\n(.*?)```", system, re.DOTALL)[0])


@pytest.mark.parametrize("error", [PromptTooLongError, OverBudgetError])
def test_long_prompt_loses_its_least_parts_first(tmp_path, error):
    parent = correct(PARENT + "#" * 9000)
    brief = make_brief(tmp_path, parent=parent, inspirations=[correct("muse = 1")], tried=[parent])
    kept, room = [], 10**6
    for _ in range(4):
        ask = Replies(block(FILE), room=room, error=error)
        assert LlmCoder(ask).write(brief).source == FILE
        text = ask.prompts[0].system + ask.prompts[0].user
        assert PROBLEM in text
        assert playbooks.contract("cpp").strip() in text
        kept.append(sum(part in text for part in ("muse = 1", "# Playbook", PARENT)))
        room = len(text) - 1
    assert kept == [3, 2, 1, 0]
    with pytest.raises(UnsupportedError if error is PromptTooLongError else error, match="too much"):
        LlmCoder(Replies(room=room, error=error)).write(brief)


def test_judge_points_at_lines_that_exist(tmp_path):
    ask = Replies(*(json.dumps(VERDICT | {"lines": lines}) for lines in ([[2, 90]], [[2, 3], 5])))
    assert LlmJudge(ask).advise(make_brief(tmp_path), correct(PARENT)).lines == ((2, 3), (5, 5))
    assert "3| A = 1" in ask.prompts[0].user
    assert '"lines" must hold' in ask.prompts[1].user


def test_judge_reads_the_vectoriser_and_counters_that_are_not_held_back(tmp_path):
    brief, attempt = make_brief(tmp_path), correct(PARENT, vectoriser="line 4: not vectorized")
    launch = KernelCounters(name="my_kernel", metrics={"launch__registers_per_thread": 64})
    counted = attempt.model_copy(update={"counters": Counters(launches=[launch])})
    without, with_counters = (next(judge_prompts(brief, each)).user for each in (attempt, counted))
    assert "line 4: not vectorized" in without
    assert "50 GFLOP/s and 2 GB/s" in without
    assert ("my_kernel" in without, "my_kernel" in with_counters) == (False, True)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{"reject": true, "reason": "Line 3 is wrong."}', "Line 3 is wrong."),
        ('{"reject": false, "reason": "It is correct, and 9x faster."}', None),
        ('{"reject": "yes", "reason": "Hm."}', None),
        ('{"reject": true}', None),
        (block(FILE), None),
    ],
)
def test_only_a_reasoned_rejection_screens_a_candidate_out(tmp_path, text, fault):
    assert LlmJudge(Script(text)).screen(make_brief(tmp_path), FILE) == fault


SECRET = torch.tensor([0.73915, 4821.0, -7.391e-12, -73915.0])


@pytest.mark.parametrize(
    "reason",
    [
        *(compare(-each, each, each.double()) for each in SECRET.split(1)),
        compare(SECRET * torch.nan, SECRET, SECRET.double()),
        compare(SECRET[:2].long() + 1, SECRET[:2].long().flip(0), SECRET[:2].long().flip(0)),
        compare(3, 4821, 4821),
        f"raised: ValueError: {SECRET}, {SECRET.numpy()!r} and {SECRET[0].item()}",
        "raised: IndexError: index 4821 is out of bounds in /home/ada739/model.py",
    ],
)
def test_no_prompt_quotes_the_users_values(tmp_path, reason):
    assert re.search(r"7\.?39|4821", reason)
    bad = rejected(FILE, reason=reason)
    bad = bad.model_copy(update={"advice": BuiltinJudge().advise(make_brief(tmp_path), bad)})
    brief = make_brief(tmp_path, parent=bad, tried=[bad], siblings=[bad])
    for prompt in (*coder_prompts(brief), *judge_prompts(brief, bad)):
        assert not re.search(r"7\.?39|4821", prompt.user)
        assert reason.split()[0] in prompt.user


def test_tuned_copies_are_told_apart_by_their_constants(tmp_path):
    tried = [correct(f'# Tiles\nROWS = {rows}\nTUNABLE = {{"ROWS": [4, 6]}}\n{FILE}') for rows in (4, 6)]
    ask = Script(block(FILE))
    LlmCoder(ask).write(make_brief(tmp_path, tried=tuple(tried)))
    assert all(f'"Tiles", with ROWS={rows}: correct' in ask.prompt.user for rows in (4, 6))
