"""Checks and races whole models, each in a process of its own. Imports no torch."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from autokernel.core.errors import SetupError
from autokernel.core.profile import Profile
from autokernel.core.progress import Progress
from autokernel.core.race import ModelVerdict
from autokernel.core.record import digest
from autokernel.patch.folder import Files, folder_files, graphs_with_kernels, runtime_files, write_folder
from autokernel.patch.mirror import write_patched_copy
from autokernel.sandbox.worker import Worker, WorkerError, environment_without_secrets

_PATCHED_MODEL = "autokernel.harness.patched_model:PatchedModel"
_MODEL_TRIALS = "autokernel.harness.model_trials:ModelTrials"
_STEP_LIMIT_S = 900
_BASELINE_LIMIT_S = 1200
_ANSWER_S = 60
_WALLS_SIGNS = "read-only|network|connect|name resolution|offline"
_WALLS_HINT = (
    "\nBeside candidates, a model has no network and cannot write. Let it read local files only, or set "
    "AUTOKERNEL_CONTAINMENT=process."
)


def judge_kernels(
    model_path: Path, profile: Profile, kernel_files: Files, progress: Progress
) -> tuple[ModelVerdict, dict[str, str]]:
    """The verdict on a patched copy of the model file, and the files of that patch's folder."""
    without_kernels = {graph.fingerprint for graph in profile.graphs} - {*graphs_with_kernels(kernel_files)}
    files = folder_files(model_path, profile, kernel_files, [*without_kernels])
    with tempfile.TemporaryDirectory(prefix="autokernel-patched-") as root:
        copy = write_patched_copy(model_path, files, Path(root))
        verdict, plain_graphs = _judge(copy, progress, profile.placement.device, profile.placement.dtype)
    # Those graphs ran as they are in the check too. Naming them only stops them counting as misses.
    extra_bytes = verdict.race.extra_bytes if verdict.race else None
    return verdict, folder_files(
        model_path, profile, kernel_files, [*without_kernels.union(plain_graphs)], extra_bytes
    )


def verify(
    patched_model_path: Path, progress: Progress, device: str | None = None, dtype: str | None = None
) -> ModelVerdict:
    """`device` and `dtype` default to what the patch records."""
    return _judge(patched_model_path, progress, device, dtype)[0]


def _judge(
    path: Path, progress: Progress, device: str | None, dtype: str | None
) -> tuple[ModelVerdict, list[str]]:
    with _Contest(path, device, dtype) as contest:
        try:
            with progress.step("Checking the patched model"):
                fault = contest.start()
            if fault is not None:
                return ModelVerdict(accepted=False, reason=fault), []
            plain_graphs, notes = contest.call("graphs_without_kernels"), contest.call("notes")
            for name in contest.call("baseline_names"):
                with progress.step(f"Compiling the baseline {name}"):
                    contest.add_baseline(name)
            for name, reason in contest.skipped.items():
                progress.note(f"Skipped the baseline {name}: {reason}")
            with progress.step("Racing the patched model"):
                race = contest.call("race", contest.skipped)
        except WorkerError as error:
            return ModelVerdict(accepted=False, reason=f"the patched model failed: {_cause(error)}"), []
    reason = "; ".join(["the outputs match the original model's on fresh inputs", *notes])
    return ModelVerdict(accepted=True, reason=reason, race=race), plain_graphs


class _Contest:
    """A worker that holds the patched model and its baselines, and is set up again if a baseline kills it."""

    def __init__(self, path: Path, device: str | None, dtype: str | None) -> None:
        self.skipped: dict[str, str] = {}
        self._path, self._device, self._dtype = path, device, dtype
        self._compiled: list[str] = []
        self._worker = _start(_PATCHED_MODEL, path)

    def start(self) -> str | None:
        _load(self._worker, "load", self._path, self._device, self._dtype)
        return self.call("check")

    def call(self, method: str, *args: object) -> Any:
        return self._worker.call(method, *args, timeout_s=_STEP_LIMIT_S)

    def add_baseline(self, name: str) -> None:
        try:
            self._worker.call("add_baseline", name, timeout_s=_BASELINE_LIMIT_S)
        except (WorkerError, SetupError, OSError) as error:
            self.skipped[name] = _cause(error)
            if not _is_sound(self._worker):
                self._restart()
        else:
            self._compiled.append(name)

    def _restart(self) -> None:
        self._worker.close()
        self._worker = _start(_PATCHED_MODEL, self._path)
        if fault := self.start():
            raise WorkerError(fault)
        compiled, self._compiled = self._compiled, []
        for name in compiled:
            self.add_baseline(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()


class Trials:
    """Tries kernel files in the whole model, which is loaded and traced once unless a variant crashes it."""

    def __init__(self, model_path: Path, profile: Profile) -> None:
        self._model_path = model_path
        self._threads, self._placement = profile.hardware.threads, profile.placement
        self._entry_modules = profile.entry_modules
        self._variants = tempfile.TemporaryDirectory(prefix="autokernel-trials-")
        self._worker: Worker | None = None

    def check(self, kernel_files: Files) -> str | None:
        """Why the whole model's outputs differ with these kernels, or None."""
        try:
            return self._call("check", self._write(kernel_files))
        except WorkerError as error:
            return _cause(error)

    def race(self, variants: Mapping[str, Files], seconds: float) -> dict[str, list[float]]:
        """Milliseconds per call of the model, by variant and round. Raises WorkerError if one fails."""
        packages = {name: self._write(files) for name, files in variants.items()}
        return self._call("race", packages, seconds)

    def _call(self, method: str, *args: object) -> Any:
        worker = self._ready()
        try:
            return worker.call(method, *args, timeout_s=_STEP_LIMIT_S)
        finally:
            if not _is_sound(worker):
                worker.close()

    def _ready(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            self._worker = _start(_MODEL_TRIALS, self._model_path)
            _load(
                self._worker,
                "load",
                self._model_path,
                Path(self._variants.name),
                self._threads,
                self._placement,
                self._entry_modules,
            )
        return self._worker

    def _write(self, kernel_files: Files) -> str:
        package = f"variant_{digest(json.dumps(dict(kernel_files), sort_keys=True))}"
        folder = Path(self._variants.name, package)
        if not folder.exists():
            write_folder({"__init__.py": "", **kernel_files, **runtime_files()}, folder)
        return package

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker is not None:
            self._worker.close()
        self._variants.cleanup()


def _start(target: str, model_path: Path) -> Worker:
    switches = {"AUTOKERNEL_DISABLE": "0", "AUTOKERNEL_STRICT": "0"}
    environment = {**environment_without_secrets(), **switches}
    return Worker(target, env=environment, contained=True, keeps_caches=True, projects=[model_path.parent])


def _is_sound(worker: Worker) -> bool:
    """After an illegal access, every later use of the GPU in that process fails."""
    try:
        return worker.alive and worker.call("is_sound", timeout_s=_ANSWER_S)
    except WorkerError:
        return False


def _load(worker: Worker, method: str, path: Path, *args: object) -> Any:
    """A step that runs the user's code and no kernel."""
    try:
        return worker.call(method, path, *args, timeout_s=_STEP_LIMIT_S)
    except WorkerError as error:
        hint = _WALLS_HINT if re.search(_WALLS_SIGNS, str(error), re.IGNORECASE) else ""
        raise SetupError(f"Loading and running {path.name} failed: {_cause(error)}{hint}") from error


def _cause(error: Exception) -> str:
    """A worker's message without the frames of its traceback."""
    lines = [line for line in str(error).splitlines() if line and not line.startswith(("  ", "Traceback"))]
    return " ".join(lines)[:600]
