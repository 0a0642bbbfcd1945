"""Evaluations on this machine: one at a time on its processor, or one on each GPU."""

import functools
import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.executor.interface import Aim, Job
from autokernel.executor.slot import Slot, inventory
from autokernel.profiling.profile import has_gpu
from autokernel.sandbox.level import announce_containment

_Result = TypeVar("_Result")
_VISIBLE = "CUDA_VISIBLE_DEVICES"


class LocalExecutor:
    ready = True

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._slots: list[Slot] = []
        self._free: queue.LifoQueue[Slot] = queue.LifoQueue()  # the warmest first
        self._threads = ThreadPoolExecutor(1)
        self.shares_processor = True

    @functools.cached_property
    def has_gpu(self) -> bool:
        return has_gpu()

    def aim(self, aim: Aim) -> None:
        if not self._slots:
            announce_containment(self._progress)
        if aim.device == "auto":
            aim = aim._replace(device="cuda" if self.has_gpu else "cpu")
        gpus = self._alike_gpus if aim.device == "cuda" else []
        self._slots = [Slot(aim, {**os.environ, _VISIBLE: gpu}) for gpu in gpus] or [Slot(aim, os.environ)]
        self._free = queue.LifoQueue()
        for slot in reversed(self._slots):
            self._free.put(slot)
        self._threads = ThreadPoolExecutor(len(self._slots))
        self.shares_processor = aim.device == "cpu"

    @property
    def slots(self) -> int:
        return len(self._slots)

    def evaluate(self, problem: Problem, source: str) -> Future[Evaluation]:
        return self._threads.submit(self._in_a_slot, lambda slot: slot.evaluate(problem, source))

    def count(self, problem: Problem, source: str) -> Future[Counters]:
        return self._threads.submit(self._in_a_slot, lambda slot: slot.count(problem, source))

    def run(self, job: Job) -> Any:
        for slot in self._slots:
            slot.rest()
        return job.function(*job.arguments, self._progress)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._slots:
            slot.close()

    def _in_a_slot(self, work: Callable[[Slot], _Result]) -> _Result:
        slot = self._free.get()
        try:
            return work(slot)
        finally:
            self._free.put(slot)

    @functools.cached_property
    def _alike_gpus(self) -> list[str]:
        """Those that are like the first, on which jobs run, as CUDA_VISIBLE_DEVICES names them."""
        gpus = inventory(os.environ)[1:]
        names = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else map(str, range(len(gpus)))
        if others := sorted({gpu.name for gpu in gpus if gpu != gpus[0]}):
            self._progress.note(f"Not using {', '.join(others)}: times compare only on {gpus[0].name}.")
        return [name.strip() for name, gpu in zip(names, gpus, strict=False) if gpu == gpus[0]]
