"""What each SDK is reduced to. None of them retries: the caller meters every attempt."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from autokernel.core.dialogue import Prompt
from autokernel.llm.faults import RequestError
from autokernel.llm.pricing import Tokens

SILENCE_S = 1200.0  # a model that reasons sends nothing for minutes
CONNECT_S = 10.0  # also the time for listing the models


class Answer(NamedTuple):
    text: str
    tokens: Tokens | None
    cut_off: bool = False
    refused: bool = False


class Provider(Protocol):
    """Both methods raise RequestError."""

    key_variable: str

    def models(self) -> list[str] | None:
        """The names that the server lists. None if this kind of server has no list."""

    def send(self, model: str, prompt: Prompt, output_limit: int) -> Answer: ...


class Extras:
    """Parameters that some servers turn down by name. That is free, and they are then left out for good."""

    def __init__(self, *groups: Sequence[str]) -> None:
        self._groups = groups  # the first of a group takes the others with it
        self._unwanted: set[str] = set()

    def send(self, create: Callable[[dict[str, Any]], Answer], parameters: dict[str, Any]) -> Answer:
        while True:
            sent = {name: value for name, value in parameters.items() if name not in self._unwanted}
            try:
                return create(sent)
            except RequestError as error:
                named = (group for group in self._groups if group[0] in sent and _declines(error, group[0]))
                if (group := next(named, None)) is None:
                    raise
                self._unwanted.update(group)


def _declines(error: RequestError, parameter: str) -> bool:
    unwanted = r"unsupported|not supported|n[o']t support|unrecogni|unknown|not permitted|verified|both"
    return error.invalid and all(
        re.search(words, error.message, re.IGNORECASE) for words in (rf"\b{parameter}(ing)?\b", unwanted)
    )


def plain_body(response: Any) -> dict[str, Any] | None:
    """The JSON of an HTTP response, or None if it is a stream of events."""
    kind = response.headers.get("content-type", "")
    if "event-stream" in kind:
        return None
    if "html" in kind:
        raise RequestError("the server answered with a web page", status=415)
    return json.loads(response.read())
