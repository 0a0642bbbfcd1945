"""Times the first token and the later ones, inside the calls that a race makes anyway."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from autokernel.core.race import TokenSpeed
from autokernel.harness.generation import next_logits


class TokenClock:
    """Register `stamp` as a forward hook of the module that each step calls."""

    def __init__(self) -> None:
        self._steps: list[tuple[float, int]] = []  # when each ended, and its tokens
        self._calls: dict[str, list[TokenSpeed]] = defaultdict(list)

    def stamp(self, _module: torch.nn.Module, _inputs: Any, output: Any) -> None:
        if (logits := next_logits(output)) is not None:
            self._steps.append((time.perf_counter(), logits.numel() // logits.shape[-1]))

    def timing(self, name: str, model: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any) -> Any:
            self._steps, start = [], time.perf_counter()
            result = model(*inputs)
            if len(self._steps) > 1:
                (first, _), *later = self._steps
                rate = sum(tokens for _, tokens in later) / (later[-1][0] - first)
                self._calls[name].append(TokenSpeed(first_token_ms=(first - start) * 1e3, tokens_per_s=rate))
            return result

        return call

    def medians(self) -> dict[str, TokenSpeed]:
        return {
            name: TokenSpeed(
                first_token_ms=statistics.median(call.first_token_ms for call in calls),
                tokens_per_s=statistics.median(call.tokens_per_s for call in calls),
            )
            for name, calls in self._calls.items()
        }
