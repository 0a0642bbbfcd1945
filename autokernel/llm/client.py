"""One way to ask a language model, whoever serves it."""

import importlib.util
import os
import textwrap
from urllib.parse import urlsplit

from autokernel.core.dialogue import Prompt, Reply
from autokernel.core.errors import SetupError
from autokernel.llm.pricing import Price, Tariff, Tokens, find_tariff
from autokernel.llm.providers import PROVIDERS, Provider, RequestError

__all__ = ["Client", "LlmError", "Prompt", "Reply", "connect"]

# Reasoning counts against these. Anthropic's SDK would demand streaming above 21,333.
OUTPUT_LIMITS = {"coder": 16_000, "judge": 8_000}
_FRAMING_TOKENS = 64  # what a server adds around the two messages
_PASSING_STATUSES = {408, 409, 429}


class LlmError(Exception):
    """A fault that may pass: the network, an overloaded server, a rate limit."""


class Client:
    def __init__(self, provider: Provider, model: str, key: str, tariff: Tariff | None) -> None:
        self._provider = provider
        self._model = model
        self._key = key
        self._tariff = tariff
        self._has_answered = False

    @property
    def priced(self) -> bool:
        """Whether replies have a cost in dollars. If not, no dollar budget can be kept."""
        return self._tariff is not None

    def most_dollars(self, prompt: Prompt) -> float:
        """The most that asking this can add to the counted cost."""
        return self._tariff(_most_tokens(prompt)) if self._tariff else 0.0

    def ask(self, prompt: Prompt) -> Reply:
        """Raises SetupError if asking again cannot help, and LlmError if it may."""
        try:
            answer = self._provider.send(self._model, prompt, OUTPUT_LIMITS[prompt.role])
        except RequestError as error:
            raise self._explain(error) from None  # the SDK's exception holds the key
        self._has_answered = True
        tokens = answer.tokens or _most_tokens(prompt)  # a server that reports no usage is not free
        return Reply(
            text=answer.text.encode(errors="replace").decode(),  # JSON can carry lone surrogates
            dollars=self._tariff(tokens) if self._tariff else None,
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cut_off=answer.cut_off,
        )

    def _explain(self, error: RequestError) -> Exception:
        if error.status == 401:  # servers quote a part of the key in this message
            return SetupError(
                f"The LLM server did not accept the key. Set {self._provider.key_variable} to a valid one."
            )
        detail = str(error).replace(self._key, "[key]") if self._key else str(error)
        cause = f"The request for {self._model} failed: {textwrap.shorten(detail, 400)}"
        if error.status in (402, 403, 404):
            return SetupError(
                f"{cause}\nCheck the model's name in --llm, the address in --api-base, "
                "and that your account may use this model."
            )
        passing = error.status is not None and (error.status in _PASSING_STATUSES or error.status >= 500)
        if passing or self._has_answered:
            return LlmError(cause)
        return SetupError(f"{cause}\nCheck --llm and --api-base, and that the server is up.")


def connect(llm: str, api_base: str | None = None, price: Price | None = None) -> Client:
    """A client for "PROVIDER/MODEL". Sends nothing. `price` overrides the model's listed price."""
    name, _, model = llm.partition("/")
    if name not in PROVIDERS or not model:
        raise SetupError(
            f"--llm {llm} is not supported. Use openai/MODEL or anthropic/MODEL. For any other server that "
            "speaks Chat Completions, use openai/MODEL with --api-base URL."
        )
    for package in (name, "genai_prices"):
        if importlib.util.find_spec(package) is None:
            raise SetupError(
                f"--llm {llm} needs the package {package}. "
                "In autokernel's folder, run: pip install -e '.[llm]'"
            )
    if api_base is not None:
        _check_address(api_base)
    provider = PROVIDERS[name]
    key = _read_key(provider.key_variable, required=api_base is None)
    tariff = find_tariff(name, model, price)
    if tariff is None and api_base is None:
        raise SetupError(
            f"The price of {model} is unknown, so spending could not be capped. Check the name, or give "
            "--price IN,OUT in dollars per million input and output tokens."
        )
    # The SDKs insist on a key even where the server wants none.
    return Client(provider(key or "none", api_base), model, key, tariff)


def _most_tokens(prompt: Prompt) -> Tokens:
    """No token is shorter than a byte."""
    size = len((prompt.system + prompt.user).encode())
    return Tokens(input=size + _FRAMING_TOKENS, output=OUTPUT_LIMITS[prompt.role])


def _read_key(variable: str, *, required: bool) -> str:
    key = os.environ.get(variable, "").strip()
    if required and not key:
        raise SetupError(f"{variable} is not set. Set it, or leave out --llm to use the built-in coder.")
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{variable} holds a line break or a character that is not ASCII. Set it again.")
    return key


def _check_address(api_base: str) -> None:
    try:
        url = urlsplit(api_base)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SetupError("--api-base is not an http or https address. An example: http://localhost:8000/v1")
    if url.username or url.password or url.query:
        raise SetupError(
            "--api-base is stored in the session, so it may hold no password or query. "
            "Put the key in the environment."
        )
