"""The three clients against a real llama.cpp server. Opt-in: see docs/providers.md."""

import os
import socket
import subprocess
import time

import pytest

from autokernel.core.errors import SetupError
from autokernel.llm.client import LlmError, Prompt, PromptTooLongError, connect

SERVER, MODEL = os.environ.get("AUTOKERNEL_LLAMA_SERVER"), os.environ.get("AUTOKERNEL_LLAMA_MODEL")
KEY = "llama-test-key"
PROMPT = Prompt(role="judge", system="You tell stories.", user="Tell a long story.", output_limit=4)
PATHS = {"openai": "/v1", "anthropic": "", "hosted_vllm": "/v1"}  # the last goes through litellm

pytestmark = pytest.mark.skipif(
    not (SERVER and MODEL), reason="set AUTOKERNEL_LLAMA_SERVER and AUTOKERNEL_LLAMA_MODEL"
)


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--alias small --host 127.0.0.1 --port {port} -c 512 -np 1 -t 1 --temp 0 --api-key {KEY}".split()
    with subprocess.Popen([SERVER, "-m", MODEL, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until_ready(server, f"http://127.0.0.1:{port}")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def wait_until_ready(server, address):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        client = connect("openai/small", address + "/v1")
    for _ in range(240):
        assert server.poll() is None, "llama-server has ended"
        try:
            return client.ask(PROMPT)
        except (SetupError, LlmError):
            time.sleep(0.5)
    pytest.fail("llama-server does not answer")


@pytest.fixture(params=PATHS)
def join(request, address, monkeypatch):
    def join(key=KEY, price=None):
        monkeypatch.setenv(f"{request.param.upper()}_API_KEY", key)
        return connect(f"{request.param}/small", address + PATHS[request.param], price)

    return join


def test_reply_is_cut_at_the_limit_counted_and_cached(join):
    client = join(price=(1, 10))
    assert client.check() == 0
    first, second = client.ask(PROMPT), client.ask(PROMPT)
    assert first.text.strip()
    assert (first.cut_off, first.output_tokens) == (True, 4)
    assert first.dollars == pytest.approx((first.input_tokens + 40) / 1e6)
    assert first.dollars < client.most_dollars(PROMPT)
    assert 0 < second.cached_tokens <= second.input_tokens == first.input_tokens


def test_prompt_beyond_the_context_is_too_long(join):
    with pytest.raises(PromptTooLongError):
        join().ask(PROMPT.model_copy(update={"user": "many words " * 600}))


def test_wrong_key_is_found_by_the_check(join):
    with pytest.raises(SetupError, match="did not accept the key"):
        join("another-key").check()
