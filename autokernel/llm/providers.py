"""Each provider's SDK behind one call. The SDKs retry rate limits, server errors and lost connections."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple, Protocol

from autokernel.core.dialogue import Prompt
from autokernel.llm.pricing import Tokens


class Answer(NamedTuple):
    text: str
    tokens: Tokens | None
    cut_off: bool


class RequestError(Exception):
    """Its message may quote the key."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Provider(Protocol):
    key_variable: ClassVar[str]

    def __init__(self, key: str, api_base: str | None) -> None: ...

    def send(self, model: str, prompt: Prompt, output_limit: int) -> Answer:
        """Raises RequestError."""


class OpenAi:
    """Chat Completions."""

    key_variable: ClassVar[str] = "OPENAI_API_KEY"

    def __init__(self, key: str, api_base: str | None) -> None:
        import openai

        self._sdk = openai.OpenAI(api_key=key, base_url=api_base)
        self._sdk_error = openai.APIError

    def send(self, model: str, prompt: Prompt, output_limit: int) -> Answer:
        with _as_request_error(self._sdk_error):
            completion = self._sdk.chat.completions.create(
                model=model,
                messages=[
                    {"role": "system", "content": prompt.system},
                    {"role": "user", "content": prompt.user},
                ],
                max_completion_tokens=output_limit,
            )
            tokens = None
            if (usage := completion.usage) and usage.prompt_tokens:
                cache = usage.prompt_tokens_details
                tokens = Tokens(
                    input=usage.prompt_tokens,
                    output=int(usage.completion_tokens),
                    cache_read=(cache and cache.cached_tokens) or 0,
                    cache_write=(cache and cache.cache_write_tokens) or 0,
                )
            choice = completion.choices[0]
            text = choice.message.content or choice.message.refusal or ""
            return Answer(str(text), tokens, choice.finish_reason == "length")


class Anthropic:
    """Messages."""

    key_variable: ClassVar[str] = "ANTHROPIC_API_KEY"

    def __init__(self, key: str, api_base: str | None) -> None:
        import anthropic

        # With no timeout of ours, the SDK refuses to ask some models for long replies without streaming.
        timeout = anthropic.Timeout(600, connect=10)
        self._sdk = anthropic.Anthropic(api_key=key, base_url=api_base, timeout=timeout)
        self._sdk_error = anthropic.APIError

    def send(self, model: str, prompt: Prompt, output_limit: int) -> Answer:
        with _as_request_error(self._sdk_error):
            message = self._sdk.messages.create(
                model=model,
                system=prompt.system,
                messages=[{"role": "user", "content": prompt.user}],
                max_tokens=output_limit,
            )
            tokens = None
            if usage := message.usage:
                read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
                tokens = Tokens(usage.input_tokens + read + written, int(usage.output_tokens), read, written)
            text = "".join(block.text for block in message.content if block.type == "text")
            cut_off = message.stop_reason in ("max_tokens", "model_context_window_exceeded")
            return Answer(text, tokens, cut_off)


PROVIDERS: dict[str, type[Provider]] = {"openai": OpenAi, "anthropic": Anthropic}  # by the SDK's package


@contextmanager
def _as_request_error(sdk_error: type[Exception]) -> Iterator[None]:
    try:
        yield
    except sdk_error as error:
        raise RequestError(str(error), getattr(error, "status_code", None)) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # The SDKs pass on whatever came with status 200, a proxy's web page included.
        raise RequestError(f"the response does not follow the provider's protocol ({error})") from None
