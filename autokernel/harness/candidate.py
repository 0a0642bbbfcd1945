"""A candidate in a contained worker of its own, as the judge sees it."""

import contextlib
import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from autokernel.core.errors import SetupError
from autokernel.harness.protocol import Failure, Job, NeedsGpu, TooSlow
from autokernel.runtime import native
from autokernel.runtime.build import BuildError
from autokernel.sandbox.worker import Worker, WorkerDiedError, WorkerError

_RUNNER = "autokernel.harness.runner:Runner"
_TRITON = ("triton", "autokernel.backends.triton_interpreter")
_SET_UP_S = 180.0


class FaultError(Exception):
    """The candidate did something wrong."""


class RaisedError(FaultError):
    """It raised an exception."""


class HungError(FaultError):
    """It passed its time limit."""


class NotRunError(Exception):
    """This machine cannot tell whether the candidate is right."""


class NeedsGpuError(NotRunError):
    """It launches CUDA."""


class TooSlowError(NotRunError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"one call would take about {seconds:.0f} s in Triton's interpreter")
        self.seconds = seconds


@dataclass(frozen=True)
class Source:
    text: str
    path: Path | None = None  # where it came from, if it has siblings to import


class Candidate:
    """A process either interprets Triton or compiles it. `prefix` and `writable` are as for a Worker."""

    def __init__(
        self,
        source: Source,
        *,
        interpret: bool,
        prefix: Sequence[str] = (),
        writable: Sequence[Path] = (),
        env: Mapping[str, str] | None = None,
        projects: Sequence[Path] = (),
    ) -> None:
        self.source, self._new_weights = source, False
        self._options: dict[str, Any] = {
            "env": {**os.environ, **(env or {}), "TRITON_INTERPRET": str(int(interpret))},
            "preload": _TRITON if importlib.util.find_spec("triton") else (),
            "prefix": prefix,
            "writable": writable,
            "projects": [*projects, *([source.path.parent] if source.path else [])],
        }
        with contextlib.suppress(BuildError):  # a worker's own builds end with it
            native.load_team()
        self._worker = Worker(_RUNNER, contained=True, **self._options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def prepare(self, job: Job) -> None:
        """Runs none of the candidate's code yet."""
        file = self.source.path or self._worker.folder / "candidate.py"
        if self.source.path is None:  # Triton reads a kernel's source from its file
            file.write_text(self.source.text, encoding="utf-8", errors="replace")
        try:
            self._worker.call("set_problem", job, file, timeout_s=_SET_UP_S)
        except WorkerError as error:
            raise SetupError(f"A worker process could not load {job.reference}: {error}") from error

    def load(self, job: Job, seconds: float) -> None:
        self.prepare(job)
        self._new_weights = False
        self.ask("load", seconds=seconds)

    def restart(self) -> None:
        self._worker.close()
        self._worker = Worker(_RUNNER, contained=True, **self._options)

    @property
    def alive(self) -> bool:
        return self._worker.alive

    def use_weights(self, new_weights: bool, seconds: float, *, again: bool = False) -> None:
        if again or new_weights != self._new_weights:
            self._new_weights = new_weights
            self.ask("use_weights", new_weights, seconds=seconds)

    def ask(self, method: str, *args: object, seconds: float) -> Any:
        """Calls a method of the Runner."""
        try:
            answer = self._worker.call("attempt", method, *args, timeout_s=seconds)
        except WorkerError as error:
            hung = isinstance(error, WorkerDiedError) and str(error).startswith("did not finish")
            raise (HungError if hung else FaultError)(str(error)) from error
        match answer:
            case Failure(message):
                raise RaisedError(message)
            case TooSlow(foreseen):
                raise TooSlowError(foreseen)
            case NeedsGpu():
                raise NeedsGpuError("CUDA kernels need an NVIDIA GPU, and this check ran on the CPU")
        return answer
