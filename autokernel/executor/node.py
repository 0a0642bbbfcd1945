"""What runs in a Ray worker process. It starts the same workers as a local run, and runs no candidate."""

import contextlib
import importlib.metadata
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray

from autokernel.core.errors import MachineError, SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.measurement import Counters
from autokernel.core.problem import Problem
from autokernel.core.profile import Hardware
from autokernel.core.progress import Progress
from autokernel.core.record import digest
from autokernel.executor.building import build_ahead, lent_to_cache
from autokernel.executor.interface import Destination, Job
from autokernel.executor.mirror import Mirror, write_whole
from autokernel.executor.slot import Slot, surveyor
from autokernel.sandbox.level import Containment, containment
from autokernel.sandbox.worker import WorkerError

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
SURVEY_S = 300
_PACKAGE = Path(__file__).parents[1]
_CODE = (".py", ".h", ".cuh", ".cpp", ".j2")
_PART_BYTES = 256 << 20
_WARM_S = 30  # how long a harness outlives its last task
_ABANDONED_S = 24 * 3600


class Survey(NamedTuple):
    processor: Hardware
    gpus: list[Hardware]
    containment: Containment
    has_nvcc: bool


class Parcel(NamedTuple):
    """What comes with a task. The files' parts follow as arguments, so Ray brings them beforehand."""

    ticket: int
    mailbox: Any  # an actor that the driver empties
    variables: Mapping[str, str]
    parts: Mapping[Path, int]  # how many each file has

    def post(self, kind: str, text: str = "") -> Any:
        # Never waited for in mid-task: Ray lends out the CPUs of a task that waits.
        return self.mailbox.put.remote((self.ticket, kind, text))


def versions() -> dict[str, str]:
    """What has to be equal on the driver and on each node. A build's suffix, such as +cpu, need not be."""
    code = b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*")) if path.suffix in _CODE)
    release = next(
        (found.version for found in importlib.metadata.distributions(name="autokernel-optimizer")), ""
    )
    return {
        "torch": importlib.metadata.version("torch").partition("+")[0],
        "autokernel": f"{release} (code {digest(code)[:8]})",
    }


def survey() -> Survey:
    for folder in _mirror().root.parent.iterdir():  # what killed drivers have left
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_S:
                shutil.rmtree(folder)
    unlimited = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    with surveyor(unlimited) as worker:
        processor, *gpus = worker.call("inventory", timeout_s=SURVEY_S)
        has_nvcc = worker.call("has_nvcc", timeout_s=SURVEY_S)
    return Survey(processor, gpus, containment(), has_nvcc)


def clear() -> None:
    shutil.rmtree(_mirror().root, ignore_errors=True)


def put_file(path: Path) -> list[Any]:
    """As arrays, which a task reads from its node's object store without a copy."""
    with path.open("rb") as file:
        return [ray.put(np.frombuffer(part, np.uint8)) for part in iter(lambda: file.read(_PART_BYTES), b"")]


def perform(parcel: Parcel, work: Callable[..., Any], arguments: tuple[Any, ...], *parts: np.ndarray) -> Any:
    """The result of `work(parcel, *arguments)`, or the error to raise on the driver."""
    parcel.post("start", ray.get_runtime_context().get_node_id())
    mirror, rest = _mirror(), iter(parts)
    try:
        for path, count in parcel.parts.items():
            own = [next(rest).data for _ in range(count)]
            if not mirror.place(path).exists():
                write_whole(mirror.place(path), own)
        with _environment(parcel.variables):
            return mirror.outward(work(parcel, *mirror.inward(arguments)))
    except OSError as error:
        return MachineError(f"On the Ray node {ray.util.get_node_ip_address()}: {error}")
    except (SetupError, WorkerError) as error:
        return type(error)(mirror.outward(str(error)))


def build(_: Parcel, source: str, gpu: str | None) -> dict[str, bytes]:
    return build_ahead(source, gpu)


def evaluate(
    _: Parcel, destination: Destination, problem: Problem, source: str, built: Mapping[str, bytes]
) -> Evaluation:
    with lent_to_cache(built), _warm.slot(destination) as slot:
        return slot.evaluate(problem, source)


def count(_: Parcel, destination: Destination, problem: Problem, source: str) -> Counters:
    with _warm.slot(destination) as slot:
        return slot.count(problem, source)


def run_job(parcel: Parcel, job: Job, directory: Path, roots: list[Path]) -> tuple[Any, dict[str, list[Any]]]:
    """The job's result, and the files that it wrote. `directory` and `roots` stand for the driver's own."""
    _warm.rest()
    directory.mkdir(parents=True, exist_ok=True)
    if job.writes:
        shutil.rmtree(job.writes, ignore_errors=True)
        job.writes.mkdir(parents=True)
    module_path = os.pathsep.join(filter(None, [*map(str, roots), os.environ.get("PYTHONPATH")]))
    progress = _Relay(parcel)
    with contextlib.chdir(directory), _environment({"PYTHONPATH": module_path} if roots else {}):
        result = job.function(*job.arguments, progress)
    ray.get(parcel.post("end"))  # all progress arrives before the result
    if job.writes is None:
        return result, {}
    written = filter(Path.is_file, job.writes.rglob("*"))
    return result, {str(path.relative_to(job.writes)): put_file(path) for path in written}


def _mirror() -> Mirror:
    context = ray.get_runtime_context()
    home = Path(tempfile.gettempdir()).resolve() / f"autokernel-ray-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    root = home / f"{context.get_node_id()[:8]}-{context.get_job_id()}"
    root.mkdir(exist_ok=True)
    os.utime(root)
    return Mirror(root)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


class _Relay(Progress):
    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[None]:
        self._parcel.post("step", title)
        yield
        self._parcel.post("done")

    def note(self, text: str) -> None:
        self._parcel.post("note", _mirror().outward(text))


class _WarmSlot:
    """Ray reuses a process for the next task, so its harness is kept for a while, references and all."""

    def __init__(self) -> None:
        self._slot: Slot | None = None
        self._key: object = None
        self._expiry = threading.Timer(0, self.rest)

    @contextlib.contextmanager
    def slot(self, destination: Destination) -> Iterator[Slot]:
        self._expiry.cancel()
        if self._expiry.is_alive():
            self._expiry.join()
        key = destination, os.environ.get("CUDA_VISIBLE_DEVICES")
        if self._slot is None or key != self._key:
            self.rest()
            self._slot, self._key = Slot(destination, os.environ), key
        try:
            yield self._slot
        finally:
            self._expiry = threading.Timer(_WARM_S, self.rest)
            self._expiry.daemon = True
            self._expiry.start()

    def rest(self) -> None:
        if self._slot is not None:
            self._slot.rest()


_warm = _WarmSlot()
