"""One contract, kept by all three real clients against a server on loopback."""

import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from loopback_llm import Completion, LoopbackLlm, Raw, failure

from autokernel.core.errors import SetupError
from autokernel.llm import provider as sdk_settings
from autokernel.llm.client import OUTPUT_FLOORS, OUTPUT_LIMITS, LlmError, Prompt, PromptTooLongError, connect

KEY = "sk-test-0123456789abcdef"
PROMPT = Prompt(role="coder", system="Be brief.", user="Écris un noyau.")
# A model, and its dollars per million input, cached input and output tokens.
LISTED = {
    "openai": ("gpt-4o-mini", 0.15, 0.075, 0.6),
    "anthropic": ("claude-haiku-4-5", 1, 0.1, 5),
    "hosted_vllm": ("gpt-4o-mini", 0.15, 0.075, 0.6),  # through litellm
}


@pytest.fixture(params=LISTED)
def provider(request, monkeypatch):
    monkeypatch.setenv(f"{request.param.upper()}_API_KEY", KEY)
    return request.param


@pytest.fixture
def server():
    with LoopbackLlm(lambda request: "Voilà.") as server:
        yield server


@pytest.fixture
def join(provider, server):
    address = server.api_base("anthropic" if provider == "anthropic" else "openai")
    return lambda model=LISTED[provider][0], **options: connect(f"{provider}/{model}", address, **options)


@pytest.fixture
def client(join):
    return join()


@pytest.mark.parametrize("streams", [True, False])
def test_prompt_and_reply_arrive_whole_and_are_priced_by_name(provider, server, client, streams):
    server.streams = streams
    server.script = lambda request: Completion("Voilà.", tokens=(1000, 200), cached_tokens=400)
    model, fresh, cached, output = LISTED[provider]
    reply = client.ask(PROMPT)
    assert (reply.text, reply.cut_off, reply.refused) == ("Voilà.", False, False)
    assert (reply.input_tokens, reply.cached_tokens, reply.output_tokens) == (1000, 400, 200)
    assert reply.dollars == pytest.approx((600 * fresh + 400 * cached + 200 * output) / 1e6)
    [request] = server.requests
    assert (request.system, request.user, request.key) == (PROMPT.system, PROMPT.user, KEY)
    assert request.body["model"] == model
    assert bool(request.body.get("stream")) == (provider != "hosted_vllm")
    if provider == "anthropic":
        assert request.body["system"][-1]["cache_control"] == {"type": "ephemeral"}


def test_litellm_streams_from_a_providers_own_address(server, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
    monkeypatch.setenv("DEEPSEEK_API_BASE", server.api_base())
    client = connect("deepseek/deepseek-chat")
    assert 0 < client.check() < 0.01
    reply = client.ask(PROMPT)
    assert (reply.text, reply.output_tokens, server.requests[-1].body["stream"]) == ("Voilà.", 200, True)
    listed = sys.modules["litellm"].model_cost["deepseek/deepseek-chat"]
    expected = 1000 * listed["input_cost_per_token"] + 200 * listed["output_cost_per_token"]
    assert reply.dollars == pytest.approx(expected)
    server.script = lambda request: Completion("half a reply", torn=True)
    with pytest.raises(LlmError) as caught:
        client.ask(PROMPT)
    assert caught.value.dollars == client.most_dollars(PROMPT)


def test_requests_overlap(server, client):
    all_in_flight = threading.Barrier(3, timeout=60)
    server.script = lambda request: (all_in_flight.wait(), request.user)[1]
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(client.ask, [Prompt(role="planner", system="s", user=user) for user in "abc"])
    assert [reply.text for reply in replies] == ["a", "b", "c"]


def test_effort_reaches_the_server(server, join):
    join(effort="high").ask(PROMPT)
    body = server.requests[0].body
    assert (body.get("reasoning_effort") or body["output_config"]["effort"]) == "high"
    with pytest.raises(SetupError, match=r"--effort.*high"):
        join(effort="great")


def test_given_price_overrides_the_list(join):
    assert join(price=(2, 30)).ask(PROMPT).dollars == pytest.approx(0.008)


@pytest.mark.parametrize("price", [None, (3, 15)])
def test_most_dollars_covers_the_dearest_reply_that_the_request_allows(server, join, price):
    def dearest(request):
        size = len((request.system + request.user).encode())
        return Completion("x", cut_off=True, tokens=(size, request.output_limit), written_tokens=size)

    server.script, client = dearest, join(price=price)
    prompt = Prompt(role="coder", system="é" * 50_000, user="x")
    reply = client.ask(prompt)
    assert (reply.cut_off, reply.output_tokens) == (True, OUTPUT_LIMITS["coder"])
    assert reply.dollars <= client.most_dollars(prompt) < reply.dollars * 1.15


def test_small_budget_buys_a_shorter_reply(server, join):
    client = join(price=(0, 100))
    assert client.affordable(PROMPT, 5) == PROMPT
    client.ask(client.affordable(PROMPT, 0.50005))
    assert server.requests[0].output_limit == 5000
    assert client.affordable(PROMPT, (OUTPUT_FLOORS["coder"] - 1) * 100 / 1e6) is None


def test_reply_without_usage_is_charged_the_most(server, client):
    server.script = lambda request: Completion("x", tokens=None)
    assert client.ask(PROMPT).dollars == client.most_dollars(PROMPT) > 0


@pytest.mark.parametrize("refused", [False, True])
def test_empty_or_refused_reply_is_still_charged(server, client, refused):
    server.script = lambda request: Completion("", refused=refused)
    reply = client.ask(PROMPT)
    assert (reply.text, reply.refused) == ("", refused)
    assert reply.dollars > 0


def test_filtered_prompt_is_a_refusal(server, client):
    server.script = lambda request: failure(400, "invalid_prompt: flagged by the content policy")
    reply = client.ask(PROMPT)
    assert (reply.refused, reply.dollars) == (True, 0)


def test_reply_is_fit_to_be_stored(server, client):
    server.script = lambda request: f"a\ud83db {request.key}"
    assert '"a?b [key]"' in client.ask(PROMPT).model_dump_json()


def test_own_server_needs_no_key_and_no_price(provider, server, join, monkeypatch):
    monkeypatch.delenv(f"{provider.upper()}_API_KEY")
    client = join("me/my-model")
    assert not client.priced
    assert client.ask(PROMPT).dollars is None
    assert server.requests[0].body["model"] == "me/my-model"


@pytest.mark.parametrize("status", [429, 500, 529])
def test_passing_fault_is_one_free_attempt(server, client, status):
    server.script = lambda request: failure(status, "busy")
    with pytest.raises(LlmError, match="busy") as caught:
        client.ask(PROMPT)
    assert (len(server.requests), caught.value.dollars, caught.value.retry_after_s) == (1, 0, 0.001)


@pytest.mark.parametrize(
    "answer",
    [
        None,
        Completion("half a reply", torn=True),
        failure(504, "gave up"),
        Raw(200, 'event: error\ndata: {"error": {"message": "overloaded"}}\n\n', "text/event-stream"),
        Raw(200, "{}"),
    ],
    ids=["hang-up", "torn", "gateway", "error in the stream", "empty"],
)
def test_lost_reply_may_have_cost_the_most(server, client, answer):
    server.script = lambda request: answer
    with pytest.raises(LlmError) as caught:
        client.ask(PROMPT)
    assert (len(server.requests), caught.value.dollars) == (1, client.most_dollars(PROMPT))


def test_silent_server_times_out(server, join, monkeypatch):
    monkeypatch.setattr(sdk_settings, "SILENCE_S", 0.05)
    given_up = threading.Event()
    server.script = lambda request: given_up.wait(60) and None
    with pytest.raises(LlmError) as caught:
        join().ask(PROMPT)
    given_up.set()
    assert caught.value.dollars > 0


@pytest.mark.parametrize(
    ("status", "message", "kind", "words"),
    [
        (401, "", SetupError, "_API_KEY"),
        (403, "", SetupError, "account"),
        (404, "", SetupError, "model's name"),
        (400, "", SetupError, "--llm"),
        (429, "insufficient_quota", SetupError, "credit"),
        (503, "", LlmError, "no luck"),
        (400, "prompt is too long: 210000 tokens > 200000 maximum", PromptTooLongError, "210000"),
        (400, "This model's maximum context length is 8192 tokens", PromptTooLongError, "8192"),
        (400, "request exceeds the available context size", PromptTooLongError, "context"),
        (413, "", PromptTooLongError, "no luck"),
    ],
)
def test_errors_name_the_fix_and_never_the_key(server, client, status, message, kind, words):
    server.script = lambda request: failure(status, f"{message} no luck with {request.key}")
    with pytest.raises(kind, match=words) as caught:
        client.ask(PROMPT)
    assert KEY[-8:] not in "".join(traceback.format_exception(caught.value))


def test_odd_refusal_may_pass_once_the_server_has_answered(server, client):
    client.ask(PROMPT)
    server.script = lambda request: failure(400, "odd")
    with pytest.raises(LlmError, match="odd"):
        client.ask(PROMPT)


def test_output_limit_is_lowered_to_the_models_own(server, client):
    too_large = failure(400, "max_tokens is too large. This model supports at most 8192 completion tokens")
    server.script = lambda request: too_large if request.output_limit > 8192 else "fine"
    assert client.ask(PROMPT).text == client.ask(PROMPT).text == "fine"
    assert [request.output_limit for request in server.requests] == [32_000, 16_000, 8_000, 8_000]


@pytest.mark.parametrize("parameter", ["stream", "stream_options", "max_tokens"])
def test_parameter_that_a_server_turns_down_is_left_out(server, parameter):
    unsupported = failure(400, f"Unsupported parameter: '{parameter}'")
    server.script = lambda request: unsupported if parameter in request.body else "fine"
    client = connect("openai/m", server.api_base())
    assert client.ask(PROMPT).text == client.ask(PROMPT).text == "fine"
    assert [request.output_limit for request in server.requests] == [OUTPUT_LIMITS["coder"]] * 3


def test_check_asks_nothing_of_a_listed_model_or_a_server_with_no_list(provider, server, client):
    for server.models in (None, Raw(501, "no GET", "text/plain"), Raw(200, "ok"), [LISTED[provider][0]]):
        assert client.check() == 0
    assert not server.requests


def test_check_finds_a_wrong_key_and_an_unknown_model(server, client):
    server.models = failure(401, "who are you?")
    server.script = lambda request: server.models
    with pytest.raises(SetupError, match="_API_KEY"):
        client.check()
    server.models, server.script = ["another"], lambda request: failure(404, "no such model")
    with pytest.raises(SetupError, match="model's name"):
        client.check()
    server.script = lambda request: "llama.cpp answers to any name"
    assert client.check() > 0


def test_server_that_is_down_is_bad_setup_until_it_has_been_reached(provider):
    with LoopbackLlm(lambda request: "fine") as server:
        address = server.api_base("anthropic" if provider == "anthropic" else "openai")
        early, late = (connect(f"{provider}/m", address, (1, 1)) for _ in range(2))
        early.check()
    with pytest.raises(SetupError, match="server is up"):
        late.check()
    with pytest.raises(LlmError) as caught:
        early.ask(PROMPT)
    assert caught.value.dollars == 0


def test_stream_that_ends_in_its_usage_needs_no_finish_reason(server):
    text = '{"choices": [{"delta": {"content": "Hi"}}]}'
    usage = '{"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 1}}'
    server.script = lambda request: Raw(200, f"data: {text}\n\ndata: {usage}\n\n", "text/event-stream")
    reply = connect("openai/own", server.api_base()).ask(PROMPT)
    assert (reply.text, reply.input_tokens) == ("Hi", 5)


def test_effort_that_anthropic_lacks_is_refused(server):
    with pytest.raises(SetupError, match="no --effort minimal"):
        connect("anthropic/own", server.api_base("anthropic"), effort="minimal")


def test_free_server_that_lists_its_models_to_any_key_is_asked_for_a_word(server):
    server.models, server.script = ["own"], lambda request: failure(401, "Invalid API Key")
    with pytest.raises(SetupError, match="did not accept the key"):
        connect("openai/own", server.api_base()).check()


def test_web_page_is_bad_setup(server):
    server.script = lambda request: Raw(200, "<html>", "text/html")
    with pytest.raises(SetupError, match="--api-base"):
        connect("openai/m", server.api_base()).ask(PROMPT)


@pytest.mark.parametrize("name", ["openai", "anthropic", "deepseek"])
@pytest.mark.parametrize("key", [None, "sk-clé", "sk-a\nb"])
def test_missing_or_garbled_key_is_refused(name, monkeypatch, key):
    variable = f"{name.upper()}_API_KEY"
    monkeypatch.setenv(variable, key) if key else monkeypatch.delenv(variable, raising=False)
    with pytest.raises(SetupError, match=variable) as caught:
        connect(f"{name}/m", price=(1, 1))
    assert "sk-" not in str(caught.value)


@pytest.mark.parametrize("model", ["no-such-model", "text-moderation-latest"])
def test_hosted_model_of_unknown_price_is_refused(provider, server, model, monkeypatch):
    monkeypatch.setenv("HOSTED_VLLM_API_BASE", server.api_base())
    with pytest.raises(SetupError, match="--price IN,OUT"):
        connect(f"{provider}/{model}")


@pytest.mark.parametrize("price", [(-1, 1), (1, float("nan")), (float("inf"), 1)])
def test_senseless_price_is_refused(server, price):
    with pytest.raises(SetupError, match="--price"):
        connect("openai/m", server.api_base(), price)


def test_missing_sdk_is_named(provider, join, monkeypatch):
    package = "litellm" if provider == "hosted_vllm" else provider
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SetupError, match=f"package {package}.*pip install"):
        join()


@pytest.mark.parametrize("llm", ["external", "gpt-5", "nobody/model", "openai/", ""])
def test_unknown_provider_is_refused(llm):
    with pytest.raises(SetupError, match="openai/MODEL or anthropic/MODEL"):
        connect(llm)


@pytest.mark.parametrize(
    ("old", "new"), [("http://", ""), ("/v1", "x/v1"), ("//", "//me:hunter2@"), ("/v1", "/v1?key=hunter2")]
)
def test_bad_address_is_refused_without_quoting_it(server, old, new):
    with pytest.raises(SetupError, match="--api-base") as caught:
        connect("openai/m", server.api_base().replace(old, new))
    assert "hunter2" not in str(caught.value)
