import contextlib
import json

import pytest
from briefs import PROBLEM, correct, make_brief, rejected
from hypothesis import given, settings
from hypothesis import strategies as st

from autokernel import playbooks
from autokernel.agents.builtin import BuiltinJudge
from autokernel.agents.edits import UnusableReplyError
from autokernel.agents.llm_pair import LlmCoder, LlmJudge, Verdict
from autokernel.agents.parsing import find_object, find_source
from autokernel.core.dialogue import Advice, Reply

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
    verdict = find_object(reply(text, cut_off), Verdict)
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
    verdict = find_object(reply(json.dumps(VERDICT | {"concern": ["vibes"]})), Verdict)
    assert (verdict.remedy, verdict.concern) == (VERDICT["remedy"], None)


@pytest.mark.parametrize(("text", "cut_off"), [(block(FILE), False), ("", False), ('{"finding": "Th', True)])
def test_answer_without_a_verdict_falls_back_on_the_rules(tmp_path, text, cut_off):
    brief, attempt = make_brief(tmp_path), correct()
    assert LlmJudge(Script(text, cut_off)).advise(brief, attempt) == BuiltinJudge().advise(brief, attempt)
