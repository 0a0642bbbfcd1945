"""Evaluations on this machine: one at a time on its processor, or several on each GPU."""

import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import psutil

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.executor.interface import Destination, Job
from autokernel.executor.pool import Pool
from autokernel.executor.slot import Slot, free_gpu_bytes, inventory
from autokernel.profiling.profile import has_gpu
from autokernel.sandbox.level import announce_containment

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SLOTS_PER_GPU = "AUTOKERNEL_SLOTS_PER_GPU"
# Most of an evaluation is the host's work, and only its timing needs the GPU alone.
_MOST_SLOTS_PER_GPU = 8
_SLOT_CORES = 2
_SLOT_BYTES = 8 << 30  # on the GPU, and on the host


class LocalExecutor:
    ready = True

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._pool = Pool([])
        self._threads = ThreadPoolExecutor(1)
        self.shares_processor = True

    @functools.cached_property
    def has_gpu(self) -> bool:
        return has_gpu()

    def aim(self, destination: Destination) -> None:
        if not self._pool.slots:
            announce_containment(self._progress)
        if destination.device == "auto":
            destination = destination._replace(device="cuda" if self.has_gpu else "cpu")
        environments = [dict(os.environ)]
        if destination.device == "cuda":
            environments = [{**os.environ, _VISIBLE: gpu} for gpu in self._alike_gpus] or environments
        if destination.device != "cpu" and self.has_gpu:
            environments *= _slots_per_gpu(environments)
        self._pool = Pool([Slot(destination, environment) for environment in environments])
        self._threads = ThreadPoolExecutor(len(environments))
        self.shares_processor = destination.device == "cpu"

    @property
    def slots(self) -> int:
        return len(self._pool.slots)

    def evaluate(self, problem: Problem, source: str) -> Future[Evaluation]:
        return self._threads.submit(self._evaluate, problem, source)

    def count(self, problem: Problem, source: str) -> Future[Counters]:
        return self._threads.submit(self._count, problem, source)

    def run(self, job: Job) -> Any:
        self._pool.rest()
        return job.function(*job.arguments, self._progress)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._pool.slots:
            slot.close()

    def _evaluate(self, problem: Problem, source: str) -> Evaluation:
        with self._pool.one(problem.path) as slot:
            evaluation = slot.evaluate(problem, source)
        if self.slots > 1 and "out of memory" in evaluation.reason:  # its neighbours may be to blame
            with self._pool.alone() as slot:
                return slot.evaluate(problem, source)
        return evaluation

    def _count(self, problem: Problem, source: str) -> Counters:
        with self._pool.one(None) as slot:
            return slot.count(problem, source)

    @functools.cached_property
    def _alike_gpus(self) -> list[str]:
        """Those that are like the first, on which jobs run, as CUDA_VISIBLE_DEVICES names them."""
        gpus = inventory(os.environ)[1:]
        names = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else map(str, range(len(gpus)))
        if others := sorted({gpu.name for gpu in gpus if gpu != gpus[0]}):
            self._progress.note(f"Not using {', '.join(others)}: times compare only on {gpus[0].name}.")
        return [name.strip() for name, gpu in zip(names, gpus, strict=False) if gpu == gpus[0]]


def _slots_per_gpu(gpus: list[dict[str, str]]) -> int:
    """`gpus` has the environment that leads to each."""
    if given := os.environ.get(_SLOTS_PER_GPU):
        if not given.isdecimal() or not int(given):
            raise SetupError(f"{_SLOTS_PER_GPU} is {given!r}. Set it to a whole number from 1 up.")
        return int(given)
    cores, host_bytes = len(psutil.Process().cpu_affinity()), psutil.virtual_memory().available
    on_host = min(cores // _SLOT_CORES, host_bytes // _SLOT_BYTES) // len(gpus)
    return max(1, min(_MOST_SLOTS_PER_GPU, on_host, free_gpu_bytes(gpus[0]) // _SLOT_BYTES))
