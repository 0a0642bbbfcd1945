"""One contract, kept by both real clients against a server on loopback."""

import sys
import traceback

import pytest
from loopback_llm import Completion, LoopbackLlm, Raw, failure

from autokernel.core.errors import SetupError
from autokernel.llm.client import OUTPUT_LIMITS, LlmError, Prompt, connect

KEY = "sk-test-0123456789abcdef"
PROMPT = Prompt(role="coder", system="Be brief.", user="Écris un noyau.")
# A model, and its dollars per million input, cached input and output tokens.
LISTED = {"openai": ("gpt-4o-mini", 0.15, 0.075, 0.6), "anthropic": ("claude-haiku-4-5", 1, 0.1, 5)}


@pytest.fixture(params=["openai", "anthropic"])
def provider(request, monkeypatch):
    monkeypatch.setenv(f"{request.param.upper()}_API_KEY", KEY)
    return request.param


@pytest.fixture
def server():
    with LoopbackLlm(lambda request: "Voilà.") as server:
        yield server


@pytest.fixture
def client(provider, server):
    return connect(f"{provider}/{LISTED[provider][0]}", server.api_base(provider))


def test_prompt_and_reply_arrive_whole(provider, server, client):
    reply = client.ask(PROMPT)
    assert (reply.text, reply.input_tokens, reply.output_tokens) == ("Voilà.", 1000, 200)
    assert not reply.cut_off
    [request] = server.requests
    assert (request.system, request.user, request.key) == (PROMPT.system, PROMPT.user, KEY)
    assert request.body["model"] == LISTED[provider][0]


def test_reply_is_priced_by_the_models_name(provider, server, client):
    server.script = lambda request: Completion("x", tokens=(1000, 200), cached_tokens=400)
    _, fresh, cached, output = LISTED[provider]
    reply = client.ask(PROMPT)
    assert reply.input_tokens == 1000
    assert reply.dollars == pytest.approx((600 * fresh + 400 * cached + 200 * output) / 1e6)


def test_given_price_overrides_the_list(provider, server):
    client = connect(f"{provider}/{LISTED[provider][0]}", server.api_base(provider), (2, 30))
    assert client.ask(PROMPT).dollars == pytest.approx(0.008)


def test_another_makers_model_is_priced_too(server):
    assert connect("openai/claude-haiku-4-5", server.api_base()).ask(PROMPT).dollars == pytest.approx(0.002)


def test_most_dollars_covers_the_longest_reply_that_the_request_allows(server, client):
    def longest(request):
        limit = request.body.get("max_completion_tokens") or request.body["max_tokens"]
        return Completion("x", cut_off=True, tokens=(len((request.system + request.user).encode()), limit))

    server.script = longest
    reply = client.ask(PROMPT)
    assert reply.cut_off
    assert reply.output_tokens == OUTPUT_LIMITS["coder"]
    assert reply.dollars <= client.most_dollars(PROMPT) < reply.dollars * 1.01


def test_reply_without_usage_is_charged_the_most(server, client):
    server.script = lambda request: Completion("x", tokens=None)
    assert client.ask(PROMPT).dollars == client.most_dollars(PROMPT) > 0


def test_empty_reply_is_still_charged(server, client):
    server.script = lambda request: ""
    reply = client.ask(PROMPT)
    assert reply.text == ""
    assert reply.dollars > 0


def test_broken_unicode_can_be_stored(server, client):
    server.script = lambda request: "a\ud83db"
    assert '"a?b"' in client.ask(PROMPT).model_dump_json()


def test_own_server_needs_no_key_and_no_price(provider, server, monkeypatch):
    monkeypatch.delenv(f"{provider.upper()}_API_KEY")
    client = connect(f"{provider}/me/my-model", server.api_base(provider))
    assert not client.priced
    assert client.ask(PROMPT).dollars is None
    assert server.requests[0].body["model"] == "me/my-model"


@pytest.mark.parametrize("status", [429, 500, 529])
def test_passing_fault_is_retried_and_then_reported(server, client, status):
    answers = iter([failure(status, "busy"), "done"])
    server.script = lambda request: next(answers, failure(status, "busy"))
    assert client.ask(PROMPT).text == "done"
    with pytest.raises(LlmError, match="busy"):
        client.ask(PROMPT)


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (401, SetupError, "_API_KEY"),
        (403, SetupError, "account"),
        (404, SetupError, "model's name"),
        (400, SetupError, "--llm"),
        (503, LlmError, "503"),
    ],
)
def test_errors_name_the_fix_and_never_the_key(server, client, status, kind, words):
    server.script = lambda request: failure(status, f"no luck with {request.key}")
    with pytest.raises(kind, match=words) as caught:
        client.ask(PROMPT)
    assert KEY[-8:] not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "answer",
    [failure(400, "too long"), Raw(200, "<html>", "text/html"), Raw(200, "{"), Raw(200, "{}"), None],
    ids=["refused", "web page", "torn", "empty", "hang-up"],
)
def test_odd_answer_is_bad_setup_until_the_server_has_once_answered(server, client, answer):
    server.script = lambda request: answer
    with pytest.raises(SetupError, match="--api-base"):
        client.ask(PROMPT)
    server.script = lambda request: "fine"
    client.ask(PROMPT)
    server.script = lambda request: answer
    with pytest.raises(LlmError):
        client.ask(PROMPT)


@pytest.mark.parametrize("key", ["", "  ", "sk-clé", "sk-a\nb"])
def test_missing_or_garbled_key_is_refused(provider, monkeypatch, key):
    variable = f"{provider.upper()}_API_KEY"
    monkeypatch.setenv(variable, key)
    with pytest.raises(SetupError, match=variable) as caught:
        connect(f"{provider}/{LISTED[provider][0]}")
    assert "sk-" not in str(caught.value)


@pytest.mark.parametrize("model", ["no-such-model", "text-moderation-latest"])
def test_hosted_model_of_unknown_price_is_refused(provider, model):
    with pytest.raises(SetupError, match="--price IN,OUT"):
        connect(f"{provider}/{model}")


@pytest.mark.parametrize("price", [(-1, 1), (1, float("nan")), (float("inf"), 1)])
def test_senseless_price_is_refused(server, price):
    with pytest.raises(SetupError, match="--price"):
        connect("openai/m", server.api_base(), price)


def test_missing_sdk_is_named(provider, server, monkeypatch):
    monkeypatch.setitem(sys.modules, provider, None)
    with pytest.raises(SetupError, match=f"package {provider}.*pip install"):
        connect(f"{provider}/m", server.api_base(provider))


@pytest.mark.parametrize("llm", ["external", "gpt-5", "gemini/gemini-2.5-pro", "openai/", ""])
def test_other_providers_are_refused(llm):
    with pytest.raises(SetupError, match="openai/MODEL or anthropic/MODEL"):
        connect(llm)


@pytest.mark.parametrize(
    ("old", "new"), [("http://", ""), ("/v1", "x/v1"), ("//", "//me:hunter2@"), ("/v1", "/v1?key=hunter2")]
)
def test_bad_address_is_refused_without_quoting_it(server, old, new):
    with pytest.raises(SetupError, match="--api-base") as caught:
        connect("openai/m", server.api_base().replace(old, new))
    assert "hunter2" not in str(caught.value)
