"""The checks that come before any slow work, and the lines that say what will run."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from autokernel import playbooks
from autokernel.core.dialogue import Role
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend
from autokernel.core.events import Budget
from autokernel.core.profile import Profile
from autokernel.core.progress import Progress
from autokernel.core.settings import EXTERNAL, Settings
from autokernel.executor.interface import Executor
from autokernel.llm.client import connect
from autokernel.patch.edit import is_patched
from autokernel.pipeline.device_jobs import DeviceJobs
from autokernel.pipeline.metering import Clients

_SIGNS: dict[Backend, str] = {
    "triton": r"(?m)^\s*(import|from)\s+triton\b",
    "cuda": r"__global__|\bcuda_source",
}


class Llms(NamedTuple):
    clients: Clients
    probe_dollars: float = 0.0

    @property
    def priced(self) -> bool:
        return bool(self.clients) and all(client.priced for client in self.clients.values())


def require_file(path: Path) -> None:
    if not path.is_file():
        raise SetupError(f"{path} is not a file. Give the path of a Python file.")


def connect_llms(settings: Settings, given: Budget) -> Llms:
    """Raises SetupError for a key, a model or a price that cannot work."""
    if settings.llm in (None, EXTERNAL):
        return Llms({})
    prices = {settings.llm_for("judge"): settings.judge_price, settings.llm: settings.price}
    by_name = {
        name: connect(name, settings.api_base, price, effort=settings.effort)
        for name, price in prices.items()
        if name is not None
    }
    some_priced = any(client.priced for client in by_name.values())
    for name, client in by_name.items():
        flag = "--price" if name == settings.llm else "--judge-price"
        # With one price known, the run would have a ceiling that the other model's calls slip under.
        if not client.priced and (given.dollars is not None or some_priced):
            advice = "Start" if some_priced else "Leave --dollars out, or start"
            raise SetupError(
                f"The price of {name} is unknown, so --dollars could not be kept. "
                f"{advice} the session with {flag} IN,OUT in dollars per million input and output tokens."
            )
    clients = {role: by_name[settings.llm_for(role) or ""] for role in get_args(Role)}
    return Llms(clients, sum(client.check() for client in by_name.values()))


def with_backends(settings: Settings, named: Sequence[Backend], executor: Executor) -> Settings:
    """With none named: the language of the user's kernel, or else all that the device can run."""
    on_gpu = _resolved(settings.device, executor).startswith("cuda")
    if not named and settings.start_from:
        named = [name for name, sign in _SIGNS.items() if re.search(sign, settings.start_from)][:1] or ["cpp"]
    if not named and (on_gpu or settings.target):
        triton = settings.model_copy(update={"backend": "triton"})
        named = ["triton", "cuda"] if on_gpu and DeviceJobs(executor, triton).builds("cuda") else ["triton"]
    first, *further = named or ["cpp"]
    settings = settings.model_copy(update={"backend": first, "further_backends": tuple(further)})
    for backend in settings.backends if settings.playbooks else ():
        playbooks.entries(backend, settings.playbooks)
    return settings


def announce(settings: Settings, limits: Budget, executor: Executor, progress: Progress) -> None:
    device = _resolved(settings.placement.device, executor)
    progress.note(f"Model: {settings.model_path}")
    if is_patched(settings.model_path):
        progress.note("The file is already patched. The original model is optimized, and is the baseline.")
    progress.note(
        f"Device: {device}. Dtype: {settings.dtype or 'as in the file'}. "
        f"Back end: {settings.plugin or ' and '.join(settings.backends)}. Search: {settings.search}."
    )
    if device == "cpu" and "triton" in settings.backends:
        progress.note(
            "Triton runs in its interpreter here: kernels are checked but untimed, and get no patch."
        )
    if device == "cpu" and "cuda" in settings.backends:
        progress.note(
            "CUDA kernels are compiled here but not run. On that GPU, resume checks and times them."
        )
    progress.note(_tell_pair(settings))
    amounts = [f"{amount:g} {name}" for name, amount in limits if amount is not None]
    if limits.minutes is None:
        amounts.append("no time limit")
    if limits.dollars is None:
        paid = settings.llm not in (None, EXTERNAL)
        amounts.append("cost is not tracked, as the model has no known price" if paid else "no cost")
    progress.note(f"Budget: {', '.join(amounts)}.")


def announce_profile(profile: Profile, progress: Progress) -> None:
    hardware = profile.hardware
    progress.note(
        f"Running in {profile.dtype} on {hardware.name} ({hardware.details}). "
        f"Eager takes {profile.eager_ms:.4g} ms. Hotspots: {len(profile.hotspots)}."
    )
    for note in profile.notes:
        progress.note(note)


def _resolved(device: str, executor: Executor) -> str:
    if device == "auto":
        return "cuda" if executor.has_gpu else "cpu"
    return device


def _tell_pair(settings: Settings) -> str:
    if settings.llm is None:
        return "Coder and judge: built-in, no key needed. For an LLM pair, add --llm PROVIDER/MODEL."
    if settings.llm == EXTERNAL:
        return "Coder and judge: external. Answer the prompts with autokernel task next and task submit."
    judge = settings.llm_for("judge")
    pair = f"Coder and judge: {judge}" if judge == settings.llm else f"Coder: {settings.llm}. Judge: {judge}"
    return f"{pair}. With --llm none, the free built-in pair runs alone."
