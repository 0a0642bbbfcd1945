"""An object that lives in a child process, so that its crash, hang or greed costs one call."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing.connection import Pipe
from typing import Any, Self

import psutil

from autokernel.core.errors import SetupError
from autokernel.sandbox.serve import send

OUTPUT_LIMIT_BYTES = 64 << 20
_POLL_S = 0.25
_SECRET = re.compile(r"KEY|TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)


class WorkerError(Exception):
    """The called method raised. The worker lives on."""


class WorkerDiedError(WorkerError):
    """The worker crashed, or was killed for passing a limit."""


def environment_without_secrets() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _SECRET.search(name)}


class Worker:
    """Hosts one instance of `target` ("package.module:Class"), built with no arguments."""

    def __init__(
        self, target: str, *, env: Mapping[str, str] | None = None, memory_limit_bytes: int | None = None
    ) -> None:
        self._memory_limit_bytes = memory_limit_bytes or int(psutil.virtual_memory().total * 0.8)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "autokernel.sandbox.serve", target, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[theirs.fileno()],
            env=env,
            start_new_session=True,
        )
        theirs.close()
        # The guard's input closes when this process ends, even by SIGKILL. It then kills the worker's
        # whole group, compilers included.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; kill -9 -{self._process.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *args: object, timeout_s: float) -> Any:
        """Calls a method there. A SetupError or OSError raised there is raised here as it is."""
        try:
            send(self._connection, (method, args))
            self._wait(timeout_s)
            error, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._died(self._describe_exit()) from None
        if isinstance(error, SetupError | OSError):
            raise error
        if error is not None:
            raise WorkerError(error)
        return value

    def close(self) -> None:
        self._guard.kill()
        self._guard.wait()
        if self._guard.stdin and not self._guard.stdin.closed:
            self._guard.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        process = psutil.Process(self._process.pid)
        while not self._connection.poll(_POLL_S):
            if not self.alive:
                raise EOFError
            if time.monotonic() > deadline:
                raise self._died(f"did not finish within {timeout_s:.0f} s")
            if process.memory_info().rss > self._memory_limit_bytes:
                raise self._died(f"used more than {self._memory_limit_bytes / 2**30:.1f} GiB of memory")
            if self._output_bytes() > OUTPUT_LIMIT_BYTES:
                raise self._died(f"printed more than {OUTPUT_LIMIT_BYTES >> 20} MiB")

    def _describe_exit(self) -> str:
        try:
            code = self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"

    def _output_bytes(self) -> int:
        return os.fstat(self._output.fileno()).st_size

    def _died(self, how: str) -> WorkerDiedError:
        tail = os.pread(self._output.fileno(), 600, max(0, self._output_bytes() - 600))
        self.close()
        last_words = tail.decode(errors="replace").strip()
        return WorkerDiedError(f"{how}; its last output: {last_words}" if last_words else how)
