"""Profiles a model file in a worker process. Imports no torch until `has_gpu` is called."""

from pathlib import Path
from typing import Any

from autokernel.core.errors import SetupError
from autokernel.core.profile import Hardware, ModelIdentity, Placement, Profile
from autokernel.core.progress import Progress
from autokernel.sandbox.worker import Worker, WorkerDiedError

_PROFILER = "autokernel.profiling.profiler:Profiler"
_REGION_PROFILER = "autokernel.profiling.region:RegionProfiler"
_STEP_LIMIT_S = 1800  # loading may include a download
_CPU = Placement()


def has_gpu() -> bool:
    """Whether torch could use a GPU here. It asks NVML, so this process gets no CUDA context."""
    import torch

    return torch.cuda.device_count() > 0


def profile_model(model_path: Path, folder: Path, progress: Progress, placement: Placement = _CPU) -> Profile:
    """Writes each hotspot's problem file and tensors under `folder`."""
    with Worker(_PROFILER) as worker:
        with progress.step("Loading the model"):
            _call(worker, model_path, "load", model_path, placement)
        with progress.step("Capturing its graphs"):
            _call(worker, model_path, "capture")
        with progress.step("Measuring its hotspots"):
            return _call(worker, model_path, "profile", folder.resolve())


def profile_region(
    model_path: Path, region: str, folder: Path, progress: Progress, placement: Placement
) -> Profile:
    """Like `profile_model`, with `region` as the only problem."""
    with Worker(_REGION_PROFILER) as worker:
        with progress.step("Loading the model"):
            _call(worker, model_path, "load", model_path, placement)
        with progress.step(f"Measuring {region}"):
            _call(worker, model_path, "choose", region)
            return _call(worker, model_path, "profile", folder.resolve())


def identify(model_path: Path, placement: Placement = _CPU) -> tuple[ModelIdentity, Hardware]:
    with Worker(_PROFILER) as worker:
        return _call(worker, model_path, "load", model_path, placement)


def _call(worker: Worker, model_path: Path, method: str, *args: object) -> Any:
    try:
        return worker.call(method, *args, timeout_s=_STEP_LIMIT_S)
    except WorkerDiedError as error:
        raise SetupError(
            f"{model_path}: the process that ran this model {error}\n"
            "Check that Model(*get_init_inputs())(*get_inputs()) runs by itself."
        ) from error
