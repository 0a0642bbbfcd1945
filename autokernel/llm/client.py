"""One way to ask a language model, whoever serves it."""

import bisect
import importlib.util
import os
import re
import textwrap
from urllib.parse import urlsplit

from autokernel.core.dialogue import Prompt, PromptTooLongError, Reply
from autokernel.core.errors import SetupError
from autokernel.llm.chat_completions import ChatCompletions
from autokernel.llm.faults import LlmError, RequestError
from autokernel.llm.lite import Lite
from autokernel.llm.messages import Messages
from autokernel.llm.pricing import Price, Tariff, Tokens, given_tariff, listed_tariff
from autokernel.llm.provider import Answer, Provider

__all__ = ["EFFORTS", "Client", "LlmError", "Prompt", "PromptTooLongError", "Reply", "connect"]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
OUTPUT_LIMITS = {"coder": 32_000, "judge": 8_000, "planner": 8_000}  # reasoning counts against these
OUTPUT_FLOORS = {"coder": 4_000, "judge": 1_000, "planner": 1_000}  # a shorter reply is not worth its prompt
_FRAMING_TOKENS = 256  # what a server adds around the two messages
_PROBE = Prompt(role="judge", system="Answer in one word.", user="Ready?", output_limit=16)
_OWN_SDKS: dict[str, type[ChatCompletions | Messages]] = {"openai": ChatCompletions, "anthropic": Messages}
_SECRET_NAME = re.compile(r"API_?KEY|SECRET|_TOKEN$")
_SHORTEST_SECRET = 8  # a key such as "test" is a word of ordinary text too


class Client:
    """May be used from several threads."""

    def __init__(self, provider: Provider, model: str, tariff: Tariff | None) -> None:
        self._provider = provider
        self._model = model
        self._tariff = tariff
        self._models_limit = max(OUTPUT_LIMITS.values())  # lowered if the server says so
        self._has_answered = False
        self._was_reached = False

    @property
    def priced(self) -> bool:
        """Whether replies have a cost in dollars. If not, no dollar budget can be kept."""
        return self._tariff is not None

    def most_dollars(self, prompt: Prompt) -> float:
        """The most that one attempt can cost."""
        if self._tariff is None:
            return 0.0
        tokens = _most_tokens(prompt)
        return max(self._tariff(tokens), self._tariff(tokens._replace(cache_write=tokens.input)))

    def affordable(self, prompt: Prompt, dollars: float) -> Prompt | None:
        """The prompt, with a lower output limit if `dollars` needs one. None if too little would be left."""
        if self.most_dollars(prompt) <= dollars:
            return prompt
        limits = range(OUTPUT_FLOORS[prompt.role], _output_limit(prompt))
        fitting = bisect.bisect(limits, dollars, key=lambda limit: self.most_dollars(_limited(prompt, limit)))
        return _limited(prompt, limits[fitting - 1]) if fitting else None

    def check(self) -> float:
        """Raises SetupError for a wrong key, model or address, and returns the dollars that it cost.

        The list of models is free. The model is asked for one word if the list raises a doubt, if the
        provider has none, or if that is free too: llama.cpp shows its list to any key. A server that does
        not serve its list passes, and its first reply decides.
        """
        try:
            listed = self._provider.models()
            self._was_reached = listed is not None
            if listed is not None and (not listed or self._model in listed) and self.most_dollars(_PROBE):
                return 0.0
        except RequestError as error:
            if not error.reached:
                raise self._explain(error, _PROBE) from None
            self._was_reached = True
            if error.status != 401:
                return 0.0
        try:
            return self.ask(_PROBE).dollars or 0.0
        except LlmError as error:
            return error.dollars

    def ask(self, prompt: Prompt) -> Reply:
        """One attempt. Raises LlmError if another may help, else PromptTooLongError or SetupError."""
        try:
            answer = self._send(prompt)
        except RequestError as error:
            if not error.filtered:
                raise self._explain(error, prompt) from None  # the SDK's exception holds the key
            answer = Answer("", Tokens(0, 0), refused=True)
        self._has_answered = self._was_reached = True
        tokens, dollars = answer.tokens or _most_tokens(prompt), None
        if self._tariff:  # a server that reports no usage is not free
            dollars = self._tariff(tokens) if answer.tokens else self.most_dollars(prompt)
        return Reply(
            text=_without_keys(answer.text.encode(errors="replace").decode()),  # JSON allows lone surrogates
            dollars=dollars,
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cut_off=answer.cut_off,
            refused=answer.refused,
            cached_tokens=tokens.cache_read,
        )

    def _send(self, prompt: Prompt) -> Answer:
        """Halves an output limit that the server turns down, which costs nothing."""
        limit, floor = min(_output_limit(prompt), self._models_limit), OUTPUT_FLOORS[prompt.role]
        while True:
            try:
                return self._provider.send(self._model, prompt, limit)
            except RequestError as error:
                if not error.about_output_limit or limit <= floor:
                    raise
                limit = max(floor, limit // 2)
                if not error.too_long:
                    self._models_limit = limit

    def _explain(self, error: RequestError, prompt: Prompt) -> Exception:
        if error.status == 401:  # servers quote a part of the key in this message
            return SetupError(
                f"The LLM server did not accept the key. Set {self._provider.key_variable} to a valid one."
            )
        cause = f"The request for {self._model} failed: {textwrap.shorten(_without_keys(error.message), 400)}"
        if error.too_long:
            return PromptTooLongError(cause)
        if error.no_credit:
            return SetupError(f"{cause}\nCheck your account's credit with the provider.")
        if error.status in (403, 404):
            return SetupError(
                f"{cause}\nCheck the model's name in --llm, the address in --api-base, "
                "and that your account may use this model."
            )
        was_fine = self._has_answered if error.reached else self._was_reached
        if error.may_pass or was_fine or (prompt is _PROBE and error.about_output_limit):
            return LlmError(
                cause, self.most_dollars(prompt) if error.may_be_billed else 0.0, error.retry_after_s
            )
        return SetupError(f"{cause}\nCheck --llm, --effort and --api-base, and that the server is up.")


def _output_limit(prompt: Prompt) -> int:
    return prompt.output_limit or OUTPUT_LIMITS[prompt.role]


def _limited(prompt: Prompt, output_limit: int) -> Prompt:
    return prompt.model_copy(update={"output_limit": output_limit})


def _most_tokens(prompt: Prompt) -> Tokens:
    """No token is shorter than a byte."""
    size = len((prompt.system + prompt.user).encode())
    return Tokens(input=size + _FRAMING_TOKENS, output=_output_limit(prompt))


def _without_keys(text: str) -> str:
    for name, value in os.environ.copy().items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "[key]")
    return text


def connect(
    llm: str, api_base: str | None = None, price: Price | None = None, *, effort: str | None = None
) -> Client:
    """A client for "PROVIDER/MODEL". Sends nothing. `price` overrides the model's listed price."""
    name, _, model = llm.partition("/")
    if not name or not model:
        raise SetupError(
            f"--llm {llm} is not PROVIDER/MODEL. Use openai/MODEL or anthropic/MODEL, a provider "
            "of litellm's, or openai/MODEL with --api-base URL for a server of your own."
        )
    if effort is not None and effort not in EFFORTS:
        raise SetupError(f"--effort {effort} is unknown. Use one of: {', '.join(EFFORTS)}.")
    if api_base is not None:
        _check_address(api_base)
    tariff = given_tariff(price) if price is not None else None
    provider: Provider
    if sdk := _OWN_SDKS.get(name):
        _require(llm, "llm", name, "genai_prices")
        key = _read_key(sdk.key_variable, required=api_base is None)
        provider = sdk(key or "none", api_base, effort)  # the SDKs insist on a key
    else:
        _require(llm, "litellm", "litellm", "genai_prices")
        provider = lite = Lite(name, model, api_base, effort)
        _read_key(lite.key_variable, required=False)
        tariff = tariff or lite.tariff()
    tariff = tariff or listed_tariff(name, model)
    if tariff is None and api_base is None:
        raise SetupError(
            f"The price of {model} is unknown, so spending could not be capped. Check the name, or give "
            "--price IN,OUT in dollars per million input and output tokens."
        )
    return Client(provider, model, tariff)


def _require(llm: str, extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise SetupError(
                f"--llm {llm} needs the package {package}. "
                f"In autokernel's folder, run: pip install -e '.[{extra}]'"
            )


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
