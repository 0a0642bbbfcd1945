"""Evaluations and jobs on a Ray cluster. The driver needs no device, and shares no file with a node."""

import contextlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray

from autokernel.core.errors import MachineError, SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.executor import node
from autokernel.executor.building import native_source
from autokernel.executor.cluster import NODE_ID, Kind, Node, commonest_kind, connect, last_line
from autokernel.executor.dispatch import Demand, Dispatcher, WorkerLostError
from autokernel.executor.interface import SUBMISSIONS_PER_DEVICE, Destination, Job
from autokernel.executor.mirror import write_whole
from autokernel.executor.model_files import import_roots, model_files
from autokernel.executor.slot import crashed
from autokernel.sandbox.level import VARIABLE as CONTAINMENT

_MOST_WAITING = 1024  # a thread waits for each submission
_MODEL_LIMIT_BYTES = 32 << 30
_CLEARING_S = 5


class RayExecutor:
    shares_processor = False

    def __init__(self, address: str, progress: Progress) -> None:
        self._progress = progress
        self._threads = ThreadPoolExecutor(_MOST_WAITING)
        self._destination = Destination()
        self._withheld: set[Path] = set()
        self._kind: Kind | None = None
        self._variables = {CONTAINMENT: os.environ[CONTAINMENT]} if os.environ.get(CONTAINMENT) else {}
        with progress.step("Connecting to Ray"):
            connect(address)
            try:
                self._dispatcher = Dispatcher(progress)
            except BaseException:
                ray.shutdown()
                raise
        self._nodes = self._dispatcher.nodes

    @property
    def has_gpu(self) -> bool:
        return any(found.kind("cuda") for found in self._nodes.alive)

    def aim(self, destination: Destination) -> None:
        if destination.device.startswith("cuda:"):
            raise SetupError(
                f"Ray chooses the GPU, so {destination.device} cannot be asked for. Use --device cuda."
            )
        if destination.device == "auto":
            destination = destination._replace(device="cuda" if self.has_gpu else "cpu")
        if destination != self._destination:
            self._destination, self._kind = destination, None
        self._choose()

    @property
    def slots(self) -> int:
        devices = sum(
            found.slots(self._destination.device) for found in self._nodes.alive if self._fits(found)
        )
        return max(1, SUBMISSIONS_PER_DEVICE * devices)

    @property
    def ready(self) -> bool:
        return self._kind is not None

    def evaluate(self, problem: Problem, source: str) -> Future[Evaluation]:
        return self._threads.submit(self._evaluate, _absolute(problem), source)

    def count(self, problem: Problem, source: str) -> Future[Counters]:
        return self._threads.submit(self._count, _absolute(problem), source)

    def run(self, job: Job) -> Any:
        files = self._model_files(job.model_path) if job.model_path else set()
        roots = [root for root in import_roots() if any(file.is_relative_to(root) for file in files)]
        try:
            arguments = job, Path.cwd(), roots
            result, written = self._dispatcher.perform(self._device(), node.run_job, *arguments, files=files)
            for name, parts in written.items():
                write_whole(Path(job.writes or "", name), (ray.get(part).data for part in parts))
        except (WorkerLostError, ray.exceptions.RayError) as error:
            raise MachineError(f"{job.title} lost its Ray worker: {last_line(error)}.") from error
        return result

    def close(self) -> None:
        self._dispatcher.closed.set()
        self._threads.shutdown(cancel_futures=True)  # each thread cancels its task
        clear = ray.remote(num_cpus=0, max_retries=0)(node.clear)
        with contextlib.suppress(ray.exceptions.RayError, ConnectionError):
            tasks = [
                clear.options(label_selector={NODE_ID: found.id}).remote() for found in self._nodes.alive
            ]
            ray.get(tasks, timeout=_CLEARING_S)
        ray.shutdown()

    def _model_files(self, model_path: Path) -> set[Path]:
        files, withheld = model_files(model_path)
        if model_path in withheld:
            raise SetupError(f"{model_path} spells out a key, and keys stay on this machine. Take it out.")
        if sum(file.stat().st_size for file in files) > _MODEL_LIMIT_BYTES:
            raise SetupError(
                f"{model_path} names more than {_MODEL_LIMIT_BYTES >> 30} GiB of local files, which is too "
                "much to send. Put them on every node, and name them by an absolute path."
            )
        for file in sorted(withheld - self._withheld):
            self._progress.note(f"{file} looks like a key, so it stays on this machine.")
        self._withheld |= withheld
        return files

    def _evaluate(self, problem: Problem, source: str) -> Evaluation:
        demand = self._device()
        assert self._kind is not None
        hardware = self._kind.hardware
        arguments = self._destination, problem, source, self._build(source, self._kind)
        try:
            evaluation = self._dispatcher.perform(demand, node.evaluate, *arguments, files=_files(problem))
        except WorkerLostError as error:
            return crashed(str(error), hardware)
        if evaluation.hardware not in (None, hardware):
            raise MachineError(f"A Ray worker timed on {evaluation.hardware}, and not on {hardware}.")
        return evaluation.model_copy(update={"hardware": hardware})

    def _count(self, problem: Problem, source: str) -> Counters:
        try:
            arguments = self._destination, problem, source
            return self._dispatcher.perform(self._device(), node.count, *arguments, files=_files(problem))
        except WorkerLostError:
            return Counters()

    def _build(self, source: str, kind: Kind) -> dict[str, bytes]:
        gpu = kind.hardware.target or self._destination.target
        if (native := native_source(source, gpu)) is None:
            return {}

        def fits(found: Node) -> bool:  # C++ is built for the processor that builds it
            return found.survey.has_nvcc if gpu else found.survey.processor.name == kind.hardware.name

        if not any(map(fits, self._nodes.alive)):
            return {}
        try:
            demand = Demand(1, 0, fits, f"a CPU and {'nvcc' if gpu else 'a C++ compiler'}", self._variables)
            return self._dispatcher.perform(demand, node.build, native, gpu)
        except WorkerLostError:
            return {}

    def _device(self) -> Demand:
        on_gpu = self._destination.device != "cpu"
        self._dispatcher.await_nodes(self._choose, "a GPU" if on_gpu else "a CPU")
        assert self._kind is not None
        threads = dict.fromkeys(node.THREAD_VARIABLES, str(self._kind.hardware.threads))
        return Demand(self._kind.cpus, int(on_gpu), self._fits, _words(self._kind), self._variables | threads)

    def _choose(self) -> Kind | None:
        if self._kind is None and (
            kind := commonest_kind(self._nodes.alive, self._destination.device, self._destination.preferred)
        ):
            self._kind = kind
            fitting, everyone = sum(map(self._fits, self._nodes.alive)), len(self._nodes.alive)
            self._progress.note(
                f"Ray: timing on {fitting} of {everyone} worker nodes, those with {_words(kind)}."
            )
        return self._kind

    def _fits(self, found: Node) -> bool:
        return self._kind is not None and found.kind(self._destination.device) == self._kind


def _words(kind: Kind) -> str:
    return f"{kind.hardware.name} and {kind.cpus} CPU{'s' if kind.cpus > 1 else ''}"


def _absolute(problem: Problem) -> Problem:
    return problem.model_copy(update={"folder": problem.folder.resolve()})


def _files(problem: Problem) -> list[Path]:
    """The problem's file and its tensors."""
    return [problem.path, *{problem.folder / name for name in _tensor_files(problem.model_dump())}]


def _tensor_files(value: Any) -> list[str]:
    if isinstance(value, dict) and {"file", "spec"} <= value.keys():
        return [value["file"]]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [name for item in items for name in _tensor_files(item)]
