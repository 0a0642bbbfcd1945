"""A parent that has imported torch and done nothing else, so that a fresh worker costs one fork.

It is told only which modules to import. It never holds a key, a problem or a candidate.
"""

import atexit
import contextlib
import gc
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence

from autokernel.sandbox.keys import environment_without_secrets

# What Python, torch and Triton read while they are imported. Each setting of these has its own parent.
_READ_AT_IMPORT = re.compile(
    r"(?!.*_DIR$|PYTHONDONTWRITEBYTECODE)"
    r"(PYTHON|PYTORCH|TORCH|TRITON|ATEN|CUDA|LD_|MALLOC|GLIBC|[GK]?OMP|KMP|MKL|OPENBLAS|DNNL|ONEDNN|LC_|LANG)"
)
_MOST_PARENTS = 4
_REQUEST_BYTES = 1024
_parents: dict[object, tuple[subprocess.Popen[bytes], socket.socket]] = {}  # the least recently used first
_lock = threading.Lock()


def fork_keeper(modules: Sequence[str], environment: Mapping[str, str], sockets: Sequence[int]) -> None:
    """Has a parent import `modules` and fork a keeper that holds `sockets`. Does not wait for that."""
    environment = environment_without_secrets(environment)
    settings = frozenset(item for item in environment.items() if _READ_AT_IMPORT.match(item[0]))
    processors = frozenset(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    key = (settings, processors, os.getpid())
    with _lock:
        parent = _parents.pop(key, None)
        if parent is None or parent[0].poll() is not None:
            parent = _start(environment)
        _parents[key] = parent
        socket.send_fds(parent[1], [" ".join(modules).encode().ljust(_REQUEST_BYTES)], sockets)
        if len(_parents) > _MOST_PARENTS:
            process, connection = _parents.pop(next(iter(_parents)))
            connection.close()  # it still serves what it has been asked for
            threading.Thread(target=process.wait, daemon=True).start()


def _start(environment: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "autokernel.sandbox.warm"],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
    return process, ours


@atexit.register
def _end_parents() -> None:
    for process, connection in _parents.values():
        connection.close()
        process.kill()
        process.wait()


def _serve(owner: socket.socket) -> None:
    from autokernel.sandbox.keeper import keep

    while True:
        request, sockets, _, _ = socket.recv_fds(owner, _REQUEST_BYTES, 2, socket.MSG_WAITALL)
        if not request:
            os._exit(0)
        for module in request.decode().split():
            with contextlib.suppress(Exception):  # the worker meets it again, and reports it
                importlib.import_module(module)
        gc.freeze()  # or a child's first collection would copy every page
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if not os.fork():
            try:
                os.dup2(os.open(os.devnull, os.O_RDONLY), owner.detach())
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                keep(*(socket.socket(fileno=descriptor) for descriptor in sockets))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for descriptor in sockets:
            os.close(descriptor)


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))
