"""The checks that come before any slow work, and the lines that say what will run."""

from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.events import Budget
from autokernel.core.profile import Profile
from autokernel.core.progress import Progress
from autokernel.core.settings import Settings
from autokernel.llm.client import Client, connect


def require_file(path: Path) -> None:
    if not path.is_file():
        raise SetupError(f"{path} is not a file. Give the path of a Python file.")


def prepare(settings: Settings, given: Budget) -> Client | None:
    """Raises SetupError unless a run can start. Returns the LLM's client, if the run has an LLM."""
    require_file(settings.model_path)
    client = connect(settings.llm, settings.api_base, settings.price) if settings.llm else None
    if client and not client.priced and given.dollars is not None:
        raise SetupError(
            f"The price of {settings.llm} is unknown, so --dollars could not be kept. Leave --dollars out, "
            "or start the session with --price IN,OUT in dollars per million input and output tokens."
        )
    return client


def announce(settings: Settings, limits: Budget, progress: Progress) -> None:
    progress.note(f"Model: {settings.model_path}")
    progress.note(f"Device: cpu. Back end: {settings.backend}. Search: {settings.search}.")
    if settings.backend == "triton":
        progress.note(
            "Triton runs in its interpreter here: kernels are checked but untimed, and get no patch."
        )
    if settings.llm:
        progress.note(f"Coder and judge: {settings.llm}. With --llm none, the free built-in pair runs alone.")
    else:
        progress.note("Coder and judge: built-in, no key needed. For an LLM pair, add --llm PROVIDER/MODEL.")
    amounts = [f"{amount:g} {name}" for name, amount in limits if amount is not None]
    if limits.minutes is None:
        amounts.append("no time limit")
    if limits.dollars is None:
        amounts.append("cost is not tracked, as the model has no known price" if settings.llm else "no cost")
    progress.note(f"Budget: {', '.join(amounts)}.")


def announce_profile(profile: Profile, progress: Progress) -> None:
    hardware = profile.hardware
    progress.note(
        f"Running in {profile.dtype} on {hardware.name} ({hardware.vector_isa}, {hardware.threads} threads). "
        f"Eager takes {profile.eager_ms:.4g} ms. Hotspots: {len(profile.hotspots)}."
    )
    for note in profile.notes:
        progress.note(note)
