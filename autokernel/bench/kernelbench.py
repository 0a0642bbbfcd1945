"""Optimizes the problems of a KernelBench checkout, each as a whole model with its own check and race."""

import random
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from autokernel.bench.sessions import run_session
from autokernel.core.errors import MachineError, SetupError
from autokernel.core.events import Budget
from autokernel.core.progress import Progress
from autokernel.core.record import Record, digest
from autokernel.core.settings import Settings
from autokernel.harness.race import EAGER, PATCHED
from autokernel.harness.timing import paired_speedup
from autokernel.pipeline.session import Session, read_session
from autokernel.sandbox.worker import Worker, WorkerError, environment_without_secrets

THRESHOLDS = (1.0, 1.2, 1.5, 2.0)
_SIZING_S = 120
Ending = Literal[
    "raced", "left to PyTorch", "no correct kernel", "failed the model check", "did not run", "too large"
]
Interval = tuple[float, float]


class ProblemResult(Record):
    name: str
    ending: Ending
    detail: str
    over_eager: Interval | None = None
    over_compile: Interval | None = None  # the fastest torch.compile setting
    seconds: float = 0.0


class Level(Record):
    level: int
    available: int
    problems: tuple[ProblemResult, ...]
    endings: dict[str, int]
    fast_0: float  # the share of the problems with a patch that passed its check
    fast_p_over_eager: dict[float, float]  # by p, the share whose whole interval lies above p
    fast_p_over_compile: dict[float, float]


class KernelBenchReport(Record):
    version: str
    levels: tuple[Level, ...]


class Plan(Record):
    levels: tuple[int, ...]
    sample: int | None  # problems of each level
    seed: int
    budget: Budget
    device: str
    largest_mb: float | None = None  # a problem with a larger tensor is not run, and counts as a loss


def bench_kernelbench(checkout: Path, plan: Plan, folder: Path, progress: Progress) -> KernelBenchReport:
    files = {level: problem_files(checkout, level) for level in plan.levels}
    levels = []
    for level, available in files.items():
        chosen = sampled(available, plan.sample, f"{plan.seed} {level}")
        results = tuple(_results(chosen, plan, folder.resolve() / f"level{level}", progress))
        levels.append(score(level, len(available), results))
    return KernelBenchReport(version=_version(checkout), levels=tuple(levels))


def problem_files(checkout: Path, level: int) -> list[Path]:
    folders = (checkout / "KernelBench" / f"level{level}", checkout / f"level{level}")
    if files := [file.resolve() for folder in folders for file in folder.glob("[0-9]*_*.py")]:
        return sorted(files, key=lambda file: (file.name.index("_"), file.name))
    raise SetupError(
        f"{checkout} holds no KernelBench/level{level}/1_NAME.py. Give a checkout of KernelBench."
    )


def sampled(files: Sequence[Path], count: int | None, seed: str) -> list[Path]:
    """A larger sample holds each smaller one, so it goes on from that one's results."""
    chosen = random.Random(seed).sample(files, len(files))[:count]
    return [file for file in files if file in chosen]


def score(level: int, available: int, results: Sequence[ProblemResult]) -> Level:
    def fast(intervals: list[Interval | None]) -> dict[float, float]:
        return {p: sum(bool(each and each[0] > p) for each in intervals) / len(results) for p in THRESHOLDS}

    endings = Counter[str](result.ending for result in results)
    return Level(
        level=level,
        available=available,
        problems=tuple(results),
        endings=dict(endings),
        fast_0=endings["raced"] / len(results),
        fast_p_over_eager=fast([result.over_eager for result in results]),
        fast_p_over_compile=fast([result.over_compile for result in results]),
    )


def _results(files: Sequence[Path], plan: Plan, folder: Path, progress: Progress) -> Iterator[ProblemResult]:
    folder.mkdir(parents=True, exist_ok=True)
    for position, file in enumerate(files, start=1):
        key = digest(file.read_bytes() + plan.model_dump_json(include={"budget", "device"}).encode())
        kept = folder / f"{file.stem}-{key[:8]}.json"
        if not kept.is_file() and plan.largest_mb and (size_mb := _largest_mb(file)) > plan.largest_mb:
            detail = f"Not run, since it has a tensor of {size_mb:,.0f} MB."
            progress.note(f"[{position}/{len(files)}] {file.stem}: {detail}")
            yield ProblemResult(name=file.stem, ending="too large", detail=detail)
            continue
        if not kept.is_file():
            start = time.monotonic()
            result = _solve(file, plan, kept.with_suffix(".session"))
            result = result.model_copy(update={"seconds": time.monotonic() - start})
            kept.write_text(result.model_dump_json(), encoding="utf-8")
            shutil.rmtree(kept.with_suffix(".session"), ignore_errors=True)  # its tensors are large
        result = ProblemResult.model_validate_json(kept.read_bytes())
        progress.note(f"[{position}/{len(files)}] {result.name}, {result.seconds:.0f} s: {result.detail}")
        yield result


def _largest_mb(file: Path) -> float:
    """Zero if that is unknown, so that the problem runs and tells what is wrong with it."""
    try:
        with Worker("autokernel.bench.footprint:Footprint", env=environment_without_secrets()) as worker:
            return worker.call("largest_bytes", file, timeout_s=_SIZING_S) / 1e6
    except (SetupError, WorkerError):
        return 0.0


def _solve(file: Path, plan: Plan, path: Path) -> ProblemResult:
    try:
        status = run_session(Settings(model_path=file, device=plan.device), plan.budget, path, Progress())
    except MachineError:
        raise
    except (SetupError, WorkerError) as error:
        return ProblemResult(name=file.stem, ending="did not run", detail=str(error))
    if status.race is None:
        with read_session(path) as session:
            return ProblemResult(name=file.stem, ending=_why_unraced(session), detail=status.outcome)
    samples = status.race.samples_ms
    intervals = {
        name: paired_speedup(samples[name], samples[PATCHED])[1] for name in samples.keys() - {PATCHED}
    }
    over_eager = intervals.pop(EAGER)
    return ProblemResult(
        name=file.stem,
        ending="raced",
        detail=status.outcome,
        over_eager=over_eager,
        over_compile=min(intervals.values(), default=None),
    )


def _why_unraced(session: Session) -> Ending:
    if session.result:
        return "failed the model check"
    fronts = session.ledger.fronts.values()
    all_wrong = any(front.candidates for front in fronts) and not any(front.correct for front in fronts)
    return "no correct kernel" if all_wrong else "left to PyTorch"


def _version(checkout: Path) -> str:
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--all", "--long"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown: not under git"
