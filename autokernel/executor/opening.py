"""Chooses the executor."""

import importlib.util
import os
import sys
from contextlib import closing

from autokernel.core.errors import SetupError
from autokernel.core.progress import Progress
from autokernel.executor.interface import Executor
from autokernel.executor.local import LocalExecutor


def open_executor(ray_address: str | None, progress: Progress) -> closing[Executor]:
    """This machine, or the Ray cluster at that address."""
    if ray_address is None:
        return closing(LocalExecutor(progress))
    if importlib.util.find_spec("ray") is None:
        raise SetupError(f"--ray needs Ray. Run: {sys.executable} -m pip install 'ray[client]'")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from autokernel.executor.remote import RayExecutor

    return closing(RayExecutor(ray_address, progress))
