"""The process above each worker. It enforces the limits, and clears up however its owner ends."""

import contextlib
import ctypes
import os
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from autokernel.sandbox import bubblewrap, serve
from autokernel.sandbox.channel import Channel

OUTPUT_LIMIT_BYTES = 64 << 20
PROCESS_LIMIT = 128 + 4 * (os.cpu_count() or 1)  # Inductor starts a few compilers per core
_FILE_LIMIT_BYTES = 16 << 30
_TAIL_BYTES = 600
_POLL_S = 0.25
_PR_SET_CHILD_SUBREAPER = 36


class Orders(NamedTuple):
    target: str
    prefix: list[str]
    environment: dict[str, str]
    directory: Path
    memory_limit_bytes: int
    folder: Path | None  # a contained worker has one
    walls: list[str] | None  # options for bubblewrap
    hidden: list[Path]


def keep(control: socket.socket, calls: socket.socket) -> None:
    """Ends by telling the owner how the worker ended, and its last output."""
    os.setsid()
    owner = Channel(control)
    orders = Orders(*owner.receive())
    os.environ.clear()
    os.environ.update(orders.environment)
    if sys.platform == "linux":  # orphans then stay below this process, where they can be found
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        _holder, inside = bubblewrap.build(orders.walls, orders.hidden) if orders.walls else (None, None)
        output, writer = os.pipe()
        if not (worker := os.fork()):
            control.close()
            _work(orders, calls, writer, inside)
        calls.close()
        os.close(writer)
        report = _watch(worker, control, output, orders.memory_limit_bytes)
        if inside:
            with contextlib.suppress(ProcessLookupError):
                os.kill(inside, signal.SIGKILL)  # the kernel ends the whole namespace at once
    except OSError as error:
        report = f"could not start: {error}", ""
    finally:
        _kill_descendants()
        if orders.folder:
            shutil.rmtree(orders.folder, ignore_errors=True)
    owner.send(report)


def _work(orders: Orders, calls: socket.socket, output: int, inside: int | None) -> NoReturn:
    code = 1
    try:
        os.setsid()
        os.dup2(output, 1)
        os.dup2(output, 2)
        was_clean = sys.platform == "linux" and not _holds_gpu()
        calls = socket.socket(fileno=os.dup2(calls.detach(), serve.DESCRIPTOR))
        os.closerange(serve.DESCRIPTOR + 1, 1024)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if orders.folder:
            with contextlib.suppress(ValueError):  # the limit is lower already
                resource.setrlimit(resource.RLIMIT_FSIZE, (_FILE_LIMIT_BYTES, _FILE_LIMIT_BYTES))
            with contextlib.suppress(OSError):  # should memory run out between two looks, this goes first
                Path("/proc/self/oom_score_adj").write_text("1000")
        if inside:
            bubblewrap.enter(inside)
        with contextlib.suppress(OSError):
            os.chdir(orders.directory)
        if orders.prefix or not was_clean:
            command = [*orders.prefix, sys.executable, "-P", "-m", serve.__name__, orders.target]
            os.execvp(command[0], command)
        tempfile.tempdir = None
        sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
        serve.serve(orders.target, calls)
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _holds_gpu() -> bool:
    """Whether an import has started CUDA, which does not survive a fork."""
    files = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return any(file.startswith(bubblewrap.GPU_FILES) for file in files)


def _watch(worker: int, control: socket.socket, output: int, memory_limit_bytes: int) -> tuple[str, str]:
    tail, printed, next_look = b"", 0, 0.0
    family = _Family()
    sources: list[int] = [control.fileno(), output]
    how = None
    while how is None:
        ready = select.select(sources, [], [], _POLL_S)[0]
        ended, status = os.waitpid(worker, os.WNOHANG)
        if output in ready or (ended and select.select([output], [], [], 0)[0]):
            chunk = os.read(output, 1 << 20)
            tail, printed = (tail + chunk)[-_TAIL_BYTES:], printed + len(chunk)
            if not chunk:
                sources = [control.fileno()]
        if ended:
            code = os.waitstatus_to_exitcode(status)
            how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        elif control.fileno() in ready:
            how = "was ended"
        elif printed > OUTPUT_LIMIT_BYTES:
            how = f"printed more than {OUTPUT_LIMIT_BYTES >> 20} MiB"
        elif time.monotonic() >= next_look:
            how, next_look = family.excess(memory_limit_bytes), time.monotonic() + _POLL_S
    return how, tail.decode(errors="replace").strip()


class _Family:
    """This process's descendants. Looking them up takes milliseconds, so it waits for a new process id."""

    def __init__(self) -> None:
        self._everyone: set[int] = set()
        self._members: list[psutil.Process] = []

    def excess(self, memory_limit_bytes: int) -> str | None:
        if not (everyone := set(psutil.pids())) <= self._everyone:
            self._everyone, self._members = everyone, psutil.Process().children(recursive=True)
        if len(self._members) > PROCESS_LIMIT:
            return f"started more than {PROCESS_LIMIT} processes"
        # The resident size counts a shared page in each process. The exact figure is slow to read.
        if self._bytes(exact=False) > memory_limit_bytes and self._bytes(exact=True) > memory_limit_bytes:
            return f"used more than {memory_limit_bytes / 2**30:.1f} GiB of memory"
        return None

    def _bytes(self, exact: bool) -> int:
        total = 0
        for member in self._members:
            with contextlib.suppress(psutil.Error):
                size = member.memory_info().rss
                with contextlib.suppress(psutil.AccessDenied):
                    size = getattr(member.memory_full_info(), "pss", size) if exact else size
                total += size
        return total


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error, OSError):
                if (group := os.getpgid(process.pid)) != os.getpgid(0):
                    os.killpg(group, signal.SIGKILL)  # which no fork can outrun
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
