"""The generator's memory-bound kernels, against the bandwidth of a plain copy."""

import functools
import random
import statistics
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from autokernel.capture.model_file import ModelFile, import_file
from autokernel.codegen.generator import Generator
from autokernel.core.errors import SetupError, UnsupportedError
from autokernel.core.evaluation import Backend
from autokernel.core.problem import Problem
from autokernel.core.profile import Hardware, Placement
from autokernel.core.record import Record, digest
from autokernel.harness import gpu_timing
from autokernel.harness.evaluate import Harness
from autokernel.harness.gpu_lock import exclusive
from autokernel.harness.hardware import describe_hardware
from autokernel.harness.timing import stopwatch, turn
from autokernel.profiling.machine import measure_ceilings
from autokernel.sandbox.worker import Worker, WorkerError

_TIMER = "autokernel.bench.gpu_kernels:KernelTimer"
_LIMIT_S = 300
_SECONDS = 0.2


class KernelFigure(Record):
    """Only a kernel that the harness has accepted has figures."""

    name: str
    backend: Backend
    bytes: int | None = None  # each input, weight and result once
    time_ms: float | None = None
    share_of_copy: float | None = None
    failure: str | None = None


class Machine(NamedTuple):
    hardware: Hardware
    copy_bytes_per_s: float


class KernelTimer:
    """Lives in a Worker. A GPU's kernel is timed as its copy is: on the device, with nothing in L2."""

    def machine(self, device: str) -> Machine:
        where = torch.device(device)
        return Machine(describe_hardware(where), measure_ceilings(where, "float32").memory_bytes_per_s)

    def load(self, problem: Path, device: str) -> int:
        """Returns the bytes that any kernel for it has to move."""
        file = ModelFile(problem, Placement(device=device))
        model, self._inputs, self._device = file.build(), file.inputs(), torch.device(device)
        self._state = model.state_dict()
        return sum(t.nbytes for t in tree_leaves([self._inputs, self._state, file.run(model, self._inputs)]))

    @torch.no_grad()
    def seconds(self, candidate: Path) -> float:
        model = import_file(candidate).ModelNew().to(self._device)
        model.load_state_dict(self._state)
        call = functools.partial(model, *self._inputs)
        call()
        if self._device.type != "cuda":
            return statistics.median(turn(functools.partial(stopwatch(None), call), _SECONDS))
        replay, flush = gpu_timing.captured(call) or call, gpu_timing.l2_flusher(self._device)

        def lap() -> float:
            flush()
            return gpu_timing.replay_seconds(replay)

        with exclusive(self._device):
            return statistics.median(turn(lap, _SECONDS))


def measure_machine(device: str) -> Machine:
    with Worker(_TIMER) as timer:
        return timer.call("machine", device, timeout_s=_LIMIT_S)


def bench_kernel(path: Path, name: str, backend: Backend, machine: Machine, tries: int) -> KernelFigure:
    """Times up to `tries` of the generator's choices, has the fastest checked, and times that one again."""
    device, failed = machine.hardware.device, functools.partial(KernelFigure, name=name, backend=backend)
    try:
        generator = Generator(path, backend, machine.hardware.target)
        with Worker(_TIMER) as timer:
            moved = timer.call("load", path, device, timeout_s=_LIMIT_S)
            best = _fastest(generator, timer, path, tries)
            with Harness(machine.hardware.target) as harness:
                problem = Problem(folder=path.parent, file=path.name, device=device)
                verdict = harness.evaluate(problem, best.read_text(encoding="utf-8"), timed=False)
            if not verdict.accepted:
                return failed(failure=f"rejected: {verdict.reason}")
            seconds = timer.call("seconds", best, timeout_s=_LIMIT_S)  # the least of many times would flatter
    except (UnsupportedError, SetupError, WorkerError) as error:
        return failed(failure=str(error).strip().splitlines()[-1])
    share = moved / seconds / machine.copy_bytes_per_s
    return KernelFigure(name=name, backend=backend, bytes=moved, time_ms=seconds * 1e3, share_of_copy=share)


def _fastest(generator: Generator, timer: Worker, problem: Path, tries: int) -> Path:
    """Climbs from the defaults, one knob at a time."""

    def timed(choices: dict) -> tuple[float, Path]:
        source = generator.source(choices)
        file = problem.with_name(f"{problem.stem}_{digest(source)}.py")
        file.write_text(source, encoding="utf-8")
        return timer.call("seconds", file, timeout_s=_LIMIT_S), file

    moves = [{knob.name: value} for knob in generator.knobs for value in knob.values[1:]]
    random.Random(0).shuffle(moves)
    chosen: dict = {}
    best = timed(chosen)
    for move in moves[: tries - 1]:
        try:
            tried = timed(chosen | move)
        except (UnsupportedError, WorkerError):  # such as a block that outgrows the chip
            continue
        if tried < best:
            chosen, best = chosen | move, tried
    return best[1]
