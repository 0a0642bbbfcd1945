"""What coders, judges and language models say, as a session stores it."""

from typing import Literal

from autokernel.core.knob import Concern
from autokernel.core.record import Record

Role = Literal["coder", "judge", "planner"]


class Advice(Record):
    """One fault of a rejected candidate, or one bottleneck of a correct one."""

    kind: Literal["repair", "optimise"]
    finding: str
    remedy: str
    concern: Concern | None = None
    lines: tuple[tuple[int, int], ...] = ()  # the first and last of each stretch to change, counted from 1


class Prompt(Record):
    role: Role
    system: str  # the same for many requests, so that a provider can cache it
    user: str
    output_limit: int | None = None  # in tokens. None: the role's own


class Reply(Record):
    text: str
    dollars: float | None  # None where the model's price is unknown, which is not the same as free
    input_tokens: int
    output_tokens: int
    cut_off: bool = False  # the model ran into its limit on output
    refused: bool = False  # by the model or by the provider's filter
    cached_tokens: int = 0  # the part of the input that was read from the provider's cache


class PromptTooLongError(Exception):
    """The model's context cannot hold the prompt. Nothing was charged."""


class OverBudgetError(Exception):
    """The dollars that are left may not cover the call. It was not made."""
