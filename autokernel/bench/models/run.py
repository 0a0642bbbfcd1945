"""Optimizes each model, and then races its patch. The folder keeps what is finished."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from autokernel.bench.models.figures import Measured, ModelFigures
from autokernel.bench.sessions import run_session
from autokernel.core.errors import MachineError, SetupError
from autokernel.core.events import Budget
from autokernel.core.profile import Ceilings
from autokernel.core.progress import Progress
from autokernel.core.record import digest
from autokernel.core.settings import Settings
from autokernel.patch.folder import Files
from autokernel.patch.mirror import write_patched_copy
from autokernel.pipeline.session import read_session
from autokernel.pipeline.setup import require_file
from autokernel.sandbox.worker import Worker, WorkerError

_FIELD = "autokernel.bench.models.field:Field"
_FIRST_RESULT = "autokernel.bench.models.first_result:FirstResult"
_LIMIT_S = 1200


def bench_models(
    paths: Sequence[Path], minutes: float, folder: Path, progress: Progress
) -> list[ModelFigures]:
    for path in paths:
        require_file(path)
    folder.mkdir(parents=True, exist_ok=True)
    found = []
    for path in map(Path.resolve, paths):
        kept = (
            folder.resolve()
            / f"{path.stem}-{digest(f'{path} {minutes}'.encode() + path.read_bytes())[:8]}.json"
        )
        if kept.is_file():
            found.append(ModelFigures.model_validate_json(kept.read_bytes()))
            continue
        try:
            found.append(_figures(path, minutes, kept.with_suffix(".session"), progress))
        except MachineError:
            raise
        except (SetupError, WorkerError) as error:  # one model must not cost the others' figures
            found.append(ModelFigures(name=path.stem, outcome=str(error)))
        else:
            kept.write_text(found[-1].model_dump_json(), encoding="utf-8")
    return found


def _figures(path: Path, minutes: float, session_path: Path, progress: Progress) -> ModelFigures:
    fresh, start = not session_path.exists(), time.monotonic()
    settings = Settings(model_path=path, device="cpu")
    status = run_session(settings, Budget(minutes=minutes), session_path, progress)
    took = (time.monotonic() - start) / 60
    with read_session(session_path) as session:
        files = session.load_files(session.result.files) if session.result and status.race else None
        profile = session.profile
    return ModelFigures(
        name=path.stem,
        outcome=status.outcome,
        hardware=profile.hardware if profile else None,
        search_minutes=status.spent.minutes,
        optimize_minutes=took if fresh else None,
        measured=_measure(path, files, profile.ceilings, progress) if files and profile else None,
    )


def _measure(path: Path, files: Files, ceilings: Ceilings, progress: Progress) -> Measured:
    with tempfile.TemporaryDirectory(prefix="autokernel-patched-") as root:
        patched = write_patched_copy(path, files, Path(root))
        with _worker(_FIELD, path) as field:
            measured = _race(field, patched, ceilings, progress)
        if measured.race.generation:  # its baselines compile the network, not the model
            return measured
        waits = []
        with progress.step("Timing the first results"):
            for is_patched in (True, False):
                with _worker(_FIRST_RESULT, path) as fresh:
                    waits.append(fresh.call("seconds", patched, is_patched, timeout_s=_LIMIT_S))
    return measured.model_copy(update={"first_result_s": tuple(waits)})


def _worker(target: str, path: Path) -> Worker:
    return Worker(target, contained=True, keeps_caches=True, projects=[path.parent])


def _race(field: Worker, patched: Path, ceilings: Ceilings, progress: Progress) -> Measured:
    field.call("load", patched, timeout_s=_LIMIT_S)
    if fault := field.call("check", timeout_s=_LIMIT_S):
        raise SetupError(f"The patched model failed its check: {fault}")
    skipped = {}
    for name in field.call("baseline_names", timeout_s=_LIMIT_S):
        try:
            with progress.step(f"Preparing {name}"):
                field.call("add_baseline", name, timeout_s=_LIMIT_S)
        except WorkerError as error:
            if not field.alive:
                raise
            skipped[name] = str(error).strip().splitlines()[-1]
    with progress.step(f"Racing {patched.stem} against all of them"):
        return Measured(
            race=field.call("race", skipped, timeout_s=_LIMIT_S),
            floor_ms=field.call("floor_ms", ceilings, timeout_s=_LIMIT_S),
            native_share=field.call("native_share", timeout_s=_LIMIT_S),
            peak_bytes=field.call("peaks", timeout_s=_LIMIT_S),
        )
