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


class Prompt(Record):
    role: Role
    system: str
    user: str


class Reply(Record):
    text: str
    dollars: float | None  # None where the model's price is unknown, which is not the same as free
    input_tokens: int
    output_tokens: int
    cut_off: bool = False  # the model ran into its limit on output
