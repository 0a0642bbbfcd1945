"""Everything that happens in a session. Its state is the replay of these.

Sources, prompts and files are stored apart, and events name them by their digest.
"""

from pathlib import Path
from typing import Literal

from autokernel.core.dialogue import Advice, Reply
from autokernel.core.evaluation import Backend, Evaluation, ModelVerdict
from autokernel.core.knob import Choices
from autokernel.core.profile import Profile
from autokernel.core.record import Record

Pair = Literal["builtin", "llm"]  # a coder and its judge


class Settings(Record):
    """What is fixed when a session starts. Never holds a key."""

    model_path: Path
    backend: Backend = "cpp"
    target: str | None = None
    llm: str | None = None
    api_base: str | None = None
    price: tuple[float, float] | None = None  # dollars per million tokens, in and out
    search: str = "map-elites"
    seed: int = 0


class Budget(Record):
    """None where nothing is given, or nothing limits."""

    minutes: float | None = None
    dollars: float | None = None
    candidates: int | None = None


class Started(Record):
    settings: Settings


class Budgeted(Record):
    """The limits on the session's totals from here on."""

    limits: Budget


class Profiled(Record):
    """A later one means other hardware: it voids every measurement before it."""

    profile: Profile  # its problems' folders are relative to the session's
    patched_model: str  # the digest that the model file will have once it is patched


class Proposed(Record):
    """A request for one candidate, which bears the request's number."""

    number: int
    hotspot: str
    pair: Pair
    parent: int | None = None
    inspirations: tuple[int, ...] = ()
    seed: int = 0


class Step(Record):
    """Finished work on the request `number`."""

    number: int
    seconds: float = 0.0  # of search time since the step before


class Replied(Step):
    role: Literal["coder", "judge"]
    prompt: str
    reply: Reply


class Advised(Step):
    advice: Advice  # on the request's parent


class Generated(Step):
    source: str
    choices: Choices | None = None


class Declined(Step):
    """The request gave no candidate."""

    cause: Literal["exhausted", "unsupported", "failed", "dollars"]
    reason: str


class Evaluated(Step):
    evaluation: Evaluation


class Assembled(Record):
    elites: frozenset[int]  # the candidates that there were to choose from
    kernel_files: dict[str, str]


class Raced(Record):
    """The verdict on the latest assembly, and the whole folder that it was given on."""

    verdict: ModelVerdict
    files: dict[str, str]


class Finished(Record):
    reason: str  # why the search ended


Event = (
    Started
    | Budgeted
    | Profiled
    | Proposed
    | Replied
    | Advised
    | Generated
    | Declined
    | Evaluated
    | Assembled
    | Raced
    | Finished
)
