"""What is fixed when a session starts."""

from pathlib import Path

from autokernel.core.dialogue import Role
from autokernel.core.evaluation import Backend
from autokernel.core.profile import Placement
from autokernel.core.record import Record

EXTERNAL = "external"  # as `llm`: a coding agent or a person answers the prompts
WHOLE_MODEL = "Model"  # as `region`: the model file is the problem


class Settings(Record):
    """Never holds a key."""

    model_path: Path
    backend: Backend = "cpp"
    further_backends: tuple[Backend, ...] = ()
    plugin: str | None = None  # another package's back end, which writes for `backend`
    target: str | None = None
    device: str = "auto"
    dtype: str | None = None
    dynamic: bool = False
    llm: str | None = None
    judge_llm: str | None = None  # also the planner. None: the same as `llm`
    api_base: str | None = None
    price: tuple[float, float] | None = None  # dollars per million tokens, in and out
    judge_price: tuple[float, float] | None = None
    effort: str | None = None
    parallel: int = 1  # LLM candidates under way at once
    screen: bool = False  # whether the judge reads each LLM candidate before the harness does
    counters_after: int = 1  # correct ancestors that a candidate needs before the judge sees its counters
    playbooks: tuple[Path, ...] = ()  # the user's own folders
    region: str | None = None  # "package.module:function": the only problem
    start_from: str | None = None  # the source of the user's own candidate
    search: str = "bandit"
    memory: bool = False  # whether winners and lessons are recalled and kept across sessions
    seed: int = 0

    def llm_for(self, role: Role) -> str | None:
        return self.llm if role == "coder" or self.llm in (None, EXTERNAL) else self.judge_llm or self.llm

    @property
    def backends(self) -> tuple[Backend, ...]:
        return self.backend, *self.further_backends

    @property
    def placement(self) -> Placement:
        for_gpu = self.backend != "cpp"
        device = self.device if for_gpu else "cpu"
        return Placement(device=device, dtype=self.dtype, for_gpu=for_gpu, dynamic=self.dynamic)
