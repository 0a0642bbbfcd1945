"""Optimizes a model as a user would, in a session that a stopped benchmark goes on with."""

from pathlib import Path

from autokernel.core.events import Budget
from autokernel.core.progress import Progress
from autokernel.core.settings import Settings
from autokernel.executor.opening import open_executor
from autokernel.pipeline.optimize import optimize, resume
from autokernel.pipeline.status import Status


def run_session(settings: Settings, budget: Budget, session: Path, progress: Progress) -> Status:
    with open_executor(None, progress) as executor:
        if session.exists() and any(session.iterdir()):
            return resume(session, Budget(), executor, progress)
        return optimize(settings, (), budget, session, executor, progress)
