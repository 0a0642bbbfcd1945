"""Profiles a model file in a worker process. Imports no torch."""

from pathlib import Path
from typing import Any

from autokernel.core.errors import SetupError
from autokernel.core.profile import Hardware, ModelIdentity, Profile
from autokernel.core.progress import Progress
from autokernel.sandbox.worker import Worker, WorkerDiedError

_PROFILER = "autokernel.profiling.profiler:Profiler"
_STEP_LIMIT_S = 1800  # loading may include a download


def profile_model(model_path: Path, folder: Path, progress: Progress) -> Profile:
    """Writes each hotspot's problem file and tensors under `folder`."""
    with Worker(_PROFILER) as worker:
        with progress.step("Loading the model"):
            _call(worker, model_path, "load", model_path)
        with progress.step("Capturing its graphs"):
            _call(worker, model_path, "capture")
        with progress.step("Measuring its hotspots"):
            return _call(worker, model_path, "profile", folder.resolve())


def identify(model_path: Path) -> tuple[ModelIdentity, Hardware]:
    with Worker(_PROFILER) as worker:
        return _call(worker, model_path, "load", model_path)


def _call(worker: Worker, model_path: Path, method: str, *args: object) -> Any:
    try:
        return worker.call(method, *args, timeout_s=_STEP_LIMIT_S)
    except WorkerDiedError as error:
        raise SetupError(
            f"{model_path}: the process that ran this model {error}\n"
            "Check that Model(*get_init_inputs())(*get_inputs()) runs by itself."
        ) from error
