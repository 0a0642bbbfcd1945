"""Everything that happens in a session. Its state is the replay of these.

Sources, prompts and files are stored apart, and events name them by their digest.
"""

from typing import Literal

from autokernel.core.dialogue import Advice, Reply, Role
from autokernel.core.evaluation import Backend, Evaluation
from autokernel.core.knob import Choices, Knob
from autokernel.core.measurement import Counters
from autokernel.core.plan import Aim, Edit, Move, Recollection
from autokernel.core.profile import Profile
from autokernel.core.race import ModelVerdict
from autokernel.core.record import Record
from autokernel.core.settings import Settings

Pair = Literal["builtin", "llm"]  # a coder and its judge
# "given" is the user's own candidate. "plan" and "guide" ask the planner, and give no candidate.
Task = Literal["write", "repair", "tune", "given", "recall", "plan", "guide"]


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


class Probed(Record):
    """What it cost to find out, at the start of a run, that the key and the model work."""

    dollars: float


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
    backend: Backend | None = None  # None: the session's first
    task: Task = "write"
    aim: Aim = Aim()

    @property
    def gives_candidate(self) -> bool:
        return self.task not in ("plan", "guide")


class Step(Record):
    """Finished work on the request `number`."""

    number: int
    seconds: float = 0.0  # of search time since the step before, of any request
    work_s: float | None = None  # what this step itself took. None: `seconds`


class Asked(Step):
    """Logged before a call. Until a reply to this prompt is logged, the call counts at its highest cost."""

    role: Role
    prompt: str
    most_dollars: float


class Unanswered(Step):
    """The call with this prompt failed, and may have cost `dollars`."""

    prompt: str
    reason: str
    dollars: float


class Replied(Step):
    role: Role
    prompt: str
    reply: Reply


class Waited(Step):
    """The time ran out while this request was open."""


class Advised(Step):
    advice: Advice  # on the request's parent


class Generated(Step):
    source: str
    choices: Choices | None = None
    fault: str | None = None  # why it is rejected without being run
    traits: tuple[str, ...] = ()  # of its syntax tree
    tunables: dict[str, tuple[int, ...]] | None = None  # the constants that it declares, its own value first
    # What there is to try at this hotspot with this back end, if the search does not know yet.
    knobs: tuple[Knob, ...] | None = None
    moves: tuple[Move, ...] | None = None


class Revised(Step):
    """The planner's edits to a tree of intentions. Ends its request."""

    edits: tuple[Edit, ...]


class Guided(Step):
    """New guidance for the coder, or None if the planner gave none. Ends its request."""

    guidance: str | None


class Declined(Step):
    """The request gave no candidate."""

    cause: Literal["exhausted", "unsupported", "failed", "dollars"]
    reason: str


class Evaluated(Step):
    evaluation: Evaluation


class Counted(Record):
    """Nsight Compute's counters for a source at a hotspot, on the hardware of the latest profile."""

    hotspot: str
    source: str
    counters: Counters


class Recalled(Record):
    """What earlier sessions know of these hotspots, on the hardware of the latest profile."""

    hotspots: dict[str, Recollection]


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
    | Probed
    | Profiled
    | Proposed
    | Asked
    | Unanswered
    | Replied
    | Waited
    | Advised
    | Generated
    | Revised
    | Guided
    | Declined
    | Evaluated
    | Counted
    | Recalled
    | Assembled
    | Raced
    | Finished
)
