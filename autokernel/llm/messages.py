"""Anthropic, and any server that speaks its Messages."""

import re
from collections.abc import Iterable
from typing import Any

from autokernel.core.dialogue import Prompt
from autokernel.core.errors import SetupError
from autokernel.llm import provider
from autokernel.llm.faults import RequestError, as_request_error
from autokernel.llm.pricing import Tokens
from autokernel.llm.provider import Answer, Extras, plain_body


class Messages:
    key_variable = "ANTHROPIC_API_KEY"

    def __init__(self, key: str, api_base: str | None, effort: str | None) -> None:
        import anthropic

        if effort in ("none", "minimal"):
            raise SetupError(f"Anthropic has no --effort {effort}. Use low, or leave the flag out.")
        timeout = anthropic.Timeout(provider.SILENCE_S, connect=provider.CONNECT_S)
        self._sdk = anthropic.Anthropic(api_key=key, base_url=api_base, timeout=timeout, max_retries=0)
        self._effort = (
            {"output_config": {"effort": effort}, "thinking": {"type": "adaptive"}} if effort else {}
        )
        self._extras = Extras(["stream"], ["thinking"])

    def models(self) -> list[str]:
        with as_request_error():
            names = [model.id for model in self._sdk.models.list(limit=1000, timeout=provider.CONNECT_S).data]
            return names + [re.sub(r"-\d{8}$", "", name) for name in names]  # an alias leaves out the date

    def send(self, model: str, prompt: Prompt, output_limit: int) -> Answer:
        request = {
            "model": model,
            "system": cached_text(prompt.system),
            "messages": [{"role": "user", "content": prompt.user}],
            "max_tokens": output_limit,
            "stream": True,
        }
        return self._extras.send(self._create, request | self._effort)

    def _create(self, parameters: dict[str, Any]) -> Answer:
        with as_request_error():
            raw = self._sdk.messages.with_raw_response.create(**parameters)
        with as_request_error(accepted=True):
            if (body := plain_body(raw.http_response)) is not None:
                text = "".join(block["text"] for block in body["content"] if block["type"] == "text")
                return _answer(text, body.get("stop_reason"), body.get("usage") or {})
            with raw.parse() as events:
                return _read_events(event.to_dict(warnings=False) for event in events)


def cached_text(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


def _read_events(events: Iterable[dict[str, Any]]) -> Answer:
    parts, reason, usage = [], None, dict[str, Any]()
    for event in events:
        if event["type"] == "message_start":  # its count of output tokens is not the last word
            usage = (event["message"].get("usage") or {}) | {"output_tokens": None}
        elif event["type"] in ("content_block_start", "content_block_delta"):
            parts.append((event.get("content_block") or event["delta"]).get("text") or "")
        elif event["type"] == "message_delta":
            reason = event["delta"].get("stop_reason") or reason
            usage |= {name: total for name, total in (event.get("usage") or {}).items() if total is not None}
    if reason is None:
        raise RequestError("the response ended before the reply did")
    return _answer("".join(parts), reason, usage)


def _answer(text: str, reason: str | None, usage: dict[str, Any]) -> Answer:
    fresh, read, written = (
        int(usage.get(f"{kind}input_tokens") or 0) for kind in ("", "cache_read_", "cache_creation_")
    )
    tokens = None
    if fresh + read + written and usage.get("output_tokens") is not None:
        tokens = Tokens(fresh + read + written, int(usage["output_tokens"]), read, written)
    cut_off = reason in ("max_tokens", "model_context_window_exceeded")
    return Answer(text, tokens, cut_off, refused=reason == "refusal")
