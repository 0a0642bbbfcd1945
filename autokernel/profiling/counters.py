"""Runs Nsight Compute on a candidate's launches. Imports no torch."""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from autokernel.core.measurement import Counters
from autokernel.core.metrics import CHIP_METRICS, TOOL_METRICS
from autokernel.core.problem import Problem
from autokernel.profiling import ncu
from autokernel.sandbox.command import run_contained
from autokernel.sandbox.level import VARIABLE
from autokernel.sandbox.worker import WorkerError

_QUERY_S = 120
_PROFILE_S = 300
_MOST_LAUNCHES = 32
_MOST_LOG_BYTES = 4 << 20
_NO_RIGHTS = (
    "The driver lets only administrators read the GPU's counters (ERR_NVGPUCTRPERM). Put `options nvidia "
    "NVreg_RestrictProfilingToAdminUsers=0` in a file in /etc/modprobe.d, and reboot. Or run as root (in a "
    f"container, with --cap-add SYS_ADMIN) and set {VARIABLE}=process, which gives up the sandbox's walls."
)
# Nothing that a candidate does causes these.
_MACHINE_FAULTS = re.compile(
    r"ERR_NVGPU|initialize the profiler|connect to the CUDA driver|driver resource|not supported on"
)


class _UnavailableError(Exception):
    """This machine gives no counters."""


def obstacle(env: Mapping[str, str] | None = None) -> str | None:
    """Why this machine gives no counters, with the fix, or None."""
    try:
        _tool_and_metrics(os.environ if env is None else env)
    except _UnavailableError as error:
        return str(error)
    return None


def collect(
    problem: Problem, source: str, env: Mapping[str, str] | None = None, *, keep: Path | None = None
) -> Counters:
    """The counters of one warm call on the problem's example. ncu's own output goes in `keep`, if given."""
    environment = os.environ if env is None else env
    try:
        tool, metrics = _tool_and_metrics(environment)
        table, printed = _profile(tool, metrics, problem, source, environment)
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            (keep / "ncu.log").write_text(table + printed, encoding="utf-8")
        if launches := ncu.parse_table(table):
            return Counters(launches=launches)
        if _MACHINE_FAULTS.search(said := ncu.complaint(table + printed)):
            raise _refusal(said)
        return Counters(failure=f"ncu saw no launch. {said} {printed[-600:]}".strip())
    except _UnavailableError as error:
        return Counters(unavailable=str(error))
    except WorkerError as error:
        return Counters(failure=f"under ncu it {error}")


def _profile(
    tool: str, metrics: tuple[str, ...], problem: Problem, source: str, environment: Mapping[str, str]
) -> tuple[str, str]:
    """ncu's log, and what else was printed."""
    with tempfile.TemporaryDirectory(prefix="autokernel-") as name:
        folder = Path(name)
        absolute = problem.model_copy(update={"folder": problem.folder.resolve()})
        (folder / "problem.json").write_text(absolute.model_dump_json(), encoding="utf-8")
        (folder / "candidate.py").write_text(source, encoding="utf-8", errors="replace")
        log = folder / "ncu.log"
        command = [
            *(tool, *ncu.AS_TABLE, "--log-file", str(log), "--metrics", ",".join(metrics)),
            *("--profile-from-start", "off", "--launch-count", str(_MOST_LAUNCHES)),
            *("--clock-control", "none"),  # the clocks are not ours to set: others may share the card
            *(sys.executable, "-m", "autokernel.profiling.counted_call", name),
        ]
        run = run_contained(
            command,
            timeout_s=_PROFILE_S,
            env={**environment, **ncu.PLAIN_NUMBERS, "TRITON_INTERPRET": "0"},
            writable=[folder],
        )
        # The candidate could write here, and must not make this process read another file.
        is_plain = log.is_file() and not log.is_symlink() and log.stat().st_size < _MOST_LOG_BYTES
        return log.read_text(encoding="utf-8", errors="replace") if is_plain else "", run.stdout + run.stderr


def _tool_and_metrics(environment: Mapping[str, str]) -> tuple[str, tuple[str, ...]]:
    if (tool := ncu.find_ncu(environment)) is None:
        raise _UnavailableError(ncu.MISSING)
    return tool, _metrics_on_offer(tool, frozenset(environment.items()))


@functools.cache
def _metrics_on_offer(tool: str, environment: frozenset[tuple[str, str]]) -> tuple[str, ...]:
    """Asked inside the sandbox, where the rights are those of a real run."""
    try:
        run = run_contained(
            [tool, "--config-file", "off", "--query-metrics"], timeout_s=_QUERY_S, env=dict(environment)
        )
    except WorkerError as error:
        raise _refusal(f"it {error}") from error
    if not (offered := offered_in(run.stdout)):
        raise _refusal(ncu.complaint(run.stdout + run.stderr) or "it lists none of the metrics.")
    return (*offered, *TOOL_METRICS.values())


def offered_in(listing: str) -> list[str]:
    """Our metrics that `ncu --query-metrics` lists. It gives their names without the suffixes."""
    names = set(re.findall(r"(?m)^\w+__\w+", listing))
    return [metric for metric in CHIP_METRICS.values() if metric.partition(".")[0] in names]


def _refusal(said: str) -> _UnavailableError:
    if "ERR_NVGPUCTRPERM" in said:
        return _UnavailableError(_NO_RIGHTS)
    return _UnavailableError(
        f"Nsight Compute cannot read counters here: {said} Check that `ncu --query-metrics` works, that its "
        "version supports this GPU and driver, and that no other profiler or DCGM holds the counters."
    )
