"""OpenAI, and any server that speaks its Chat Completions."""

from collections.abc import Iterable
from typing import Any

from autokernel.core.dialogue import Prompt
from autokernel.llm import provider
from autokernel.llm.faults import RequestError, as_request_error
from autokernel.llm.pricing import Tokens
from autokernel.llm.provider import Answer, Extras, plain_body

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


class ChatCompletions:
    key_variable = "OPENAI_API_KEY"

    def __init__(self, key: str, api_base: str | None, effort: str | None) -> None:
        import openai

        timeout = openai.Timeout(provider.SILENCE_S, connect=provider.CONNECT_S)
        self._sdk = openai.OpenAI(api_key=key, base_url=api_base, timeout=timeout, max_retries=0)
        self._effort = {"reasoning_effort": effort} if effort else {}
        # Some servers know the limit only by its old name, and would silently go on without one.
        self._limit_names = ["max_completion_tokens", *(["max_tokens"] if api_base else [])]
        self._extras = Extras(["stream_options"], ["stream", "stream_options"], ["max_tokens"])

    def models(self) -> list[str]:
        with as_request_error():
            return [model.id for model in self._sdk.models.list(timeout=provider.CONNECT_S).data]

    def send(self, model: str, prompt: Prompt, output_limit: int) -> Answer:
        limits = dict.fromkeys(self._limit_names, output_limit)
        request = {"model": model, "messages": messages(prompt)}
        return self._extras.send(self._create, request | limits | self._effort | STREAMING)

    def _create(self, parameters: dict[str, Any]) -> Answer:
        with as_request_error():
            raw = self._sdk.chat.completions.with_raw_response.create(**parameters)
        with as_request_error(accepted=True):
            if (body := plain_body(raw.http_response)) is not None:
                return read_completion([body])
            with raw.parse() as chunks:
                return read_completion(chunk.to_dict(warnings=False) for chunk in chunks)


def messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}]


def read_completion(chunks: Iterable[dict[str, Any]]) -> Answer:
    """Joins a stream's chunks. A whole completion counts as one chunk."""
    parts, reason, tokens, refused = [], None, None, False
    for chunk in chunks:
        tokens = _tokens(chunk.get("usage")) or tokens
        for choice in (chunk.get("choices") or [])[:1]:
            message = choice.get("message") or choice.get("delta") or {}
            parts.append(message.get("content") or message.get("refusal") or "")
            refused |= bool(message.get("refusal"))
            reason = choice.get("finish_reason") or ("stop" if choice.get("message") else reason)
    if reason == "error" or (reason is None and tokens is None):  # the usage comes last
        raise RequestError("the response ended before the reply did")
    return Answer("".join(parts), tokens, reason == "length", refused or reason == "content_filter")


def _tokens(usage: dict[str, Any] | None) -> Tokens | None:
    if not usage or not usage.get("prompt_tokens") or usage.get("completion_tokens") is None:
        return None
    cache = usage.get("prompt_tokens_details") or {}
    return Tokens(
        input=int(usage["prompt_tokens"]),
        # Some servers count reasoning in the total alone.
        output=max(usage["completion_tokens"], (usage.get("total_tokens") or 0) - usage["prompt_tokens"]),
        cache_read=int(cache.get("cached_tokens") or 0),
        cache_write=int(cache.get("cache_write_tokens") or cache.get("cache_creation_tokens") or 0),
    )
