"""Runs a tool, such as a profiler, that itself starts candidate code."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from autokernel.sandbox.worker import Worker

_KEPT_BYTES = 8 << 20


def run_contained(
    command: Sequence[str | Path],
    *,
    timeout_s: float,
    env: Mapping[str, str] | None = None,
    writable: Sequence[Path] = (),
) -> subprocess.CompletedProcess[str]:
    """Raises WorkerError if it cannot start, or passes a limit. Keeps the end of what it prints."""
    with Worker("autokernel.sandbox.command:Shell", env=env, contained=True, writable=writable) as worker:
        code, *streams = worker.call("run", list(map(str, command)), timeout_s=timeout_s)
    return subprocess.CompletedProcess(command, code, *(text.decode(errors="replace") for text in streams))


class Shell:
    def run(self, command: list[str]) -> tuple[int, bytes, bytes]:
        done = subprocess.run(command, capture_output=True)
        return done.returncode, done.stdout[-_KEPT_BYTES:], done.stderr[-_KEPT_BYTES:]
