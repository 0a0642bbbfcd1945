"""Everything besides evaluations that needs the device. Each call is the same here and on a cluster."""

import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autokernel import backends
from autokernel.core.errors import MachineError, SetupError
from autokernel.core.evaluation import Backend
from autokernel.core.profile import Hardware, ModelIdentity, Placement, Profile
from autokernel.core.progress import Progress
from autokernel.core.race import ModelVerdict
from autokernel.core.settings import Settings
from autokernel.executor.interface import Destination, Executor, Job
from autokernel.patch.folder import Files
from autokernel.pipeline.assemble import Elite, assemble
from autokernel.pipeline.verify import judge_kernels
from autokernel.profiling.profile import has_gpu, identify, profile_model, profile_region


class DeviceJobs:
    """Aims `executor` at the session's device, and raises SetupError unless kernels build there."""

    def __init__(self, executor: Executor, settings: Settings, preferred: Hardware | None = None) -> None:
        self.executor = executor
        self._model_path, self._placement = settings.model_path, settings.placement
        self._target, self._region = settings.target, settings.region
        executor.aim(Destination(self._placement.device, settings.target, preferred))
        self._tools: Job | None = Job(
            "Looking for compilers", _require_tools, (settings.backends, settings.target)
        )
        if executor.ready:  # else the session starts first, so that a vain wait leaves something to resume
            self._look_for_tools()

    def builds(self, backend: Backend) -> bool:
        if not self.executor.ready:
            return False
        try:
            self.executor.run(Job("Looking for compilers", _require_tools, ([backend], self._target)))
        except MachineError:
            raise
        except SetupError:
            return False
        return True

    def identify(self) -> tuple[ModelIdentity, Hardware]:
        arguments = self._model_path, self._placement
        return self._run(Job("Loading the model", _identify, arguments, self._model_path))

    def profile(self, folder: Path) -> Profile:
        """Fills the empty `folder` with the hotspots' problems."""
        arguments = self._model_path, folder, self._placement, self._region
        job = Job("Capturing and measuring the model", _profile, arguments, self._model_path, folder)
        profile: Profile = self._run(job)
        # A module that only the worker has is as good as an installed package.
        sources = profile.identity.sources.items()
        here = {name: stored for name, stored in sources if (self._model_path.parent / name).is_file()}
        return profile.model_copy(update={"identity": profile.identity.model_copy(update={"sources": here})})

    def assemble(self, profile: Profile, elites: Mapping[str, Sequence[Elite]]) -> dict[str, str]:
        arguments = self._model_path, profile, elites
        return self._run(Job("Assembling the winners", assemble, arguments, self._model_path))

    def judge(self, profile: Profile, kernel_files: Files) -> tuple[ModelVerdict, dict[str, str]]:
        arguments = self._model_path, profile, kernel_files
        job = Job("Checking and racing the patched model", judge_kernels, arguments, self._model_path)
        return self._run(job)

    def _run(self, job: Job) -> Any:
        self._look_for_tools()
        return self.executor.run(job)

    def _look_for_tools(self) -> None:
        if self._tools:
            self.executor.run(self._tools)
            self._tools = None


def _require_tools(wanted: Sequence[Backend], target: str | None, _: Progress) -> None:
    for backend in wanted:
        backends.require(backend, target)
    if "cpp" in wanted or has_gpu():  # on a GPU, Triton builds its launchers against them too
        require_python_headers()


def require_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise SetupError(
            "Python.h is missing, so torch.compile cannot build the baselines. "
            "Install Python's headers (on Debian and Ubuntu: python3-dev)."
        )


def _identify(model_path: Path, placement: Placement, _: Progress) -> tuple[ModelIdentity, Hardware]:
    return identify(model_path, placement)


def _profile(
    model_path: Path, folder: Path, placement: Placement, region: str | None, progress: Progress
) -> Profile:
    if region:
        return profile_region(model_path, region, folder, progress, placement)
    return profile_model(model_path, folder, progress, placement)
