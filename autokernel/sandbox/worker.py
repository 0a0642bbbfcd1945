"""An object that lives in a child process, so that its crash, hang or greed costs one call."""

import contextlib
import os
import select
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from autokernel.core.errors import SetupError
from autokernel.sandbox.channel import Channel
from autokernel.sandbox.codec import CodecError
from autokernel.sandbox.folder import furnish, inductor_cache, keep_caches, lock_folder
from autokernel.sandbox.keeper import Orders
from autokernel.sandbox.keys import environment_without_secrets, key_files
from autokernel.sandbox.level import containment
from autokernel.sandbox.warm import fork_keeper

__all__ = ["Worker", "WorkerDiedError", "WorkerError", "environment_without_secrets"]

_LAST_WORDS_S = 5.0
_CLEARING_UP_S = 30.0
_ERROR_CHARACTERS = 20_000


class WorkerError(Exception):
    """The called method raised. The worker lives on."""


class WorkerDiedError(WorkerError):
    """The worker crashed, or was killed for passing a limit."""


class ClaimedSetupError(WorkerError, SetupError):
    """A contained worker raised SetupError. A candidate can do that too, so it need not end the run."""


class Worker:
    """Hosts one instance of `target` ("package.module:Class"), built with no arguments.

    The target's module and `preload` are imported once for all workers, and must compute nothing then.
    With a `prefix`, such as a sanitizer's command line, a new Python starts under that command instead.

    A `contained` worker may run candidate code: see docs/containment.md. It writes in `folder`, which ends
    with it, and in `writable`. If it `keeps_caches`, what it compiles serves the next such worker.
    The .env files around `projects` are hidden from it.
    """

    def __init__(
        self,
        target: str,
        *,
        env: Mapping[str, str] | None = None,
        memory_limit_bytes: int | None = None,
        preload: Sequence[str] = (),
        prefix: Sequence[str] = (),
        contained: bool = False,
        writable: Sequence[Path] = (),
        keeps_caches: bool = False,
        projects: Sequence[Path] = (),
    ) -> None:
        memory_limit_bytes = memory_limit_bytes or int(psutil.virtual_memory().total * 0.8)
        environment = dict(os.environ if env is None else env)
        modules = [*preload, target.partition(":")[0]]
        walled = contained and containment().level == "bubblewrap"
        self._folder = Path(tempfile.mkdtemp(prefix="autokernel-")).resolve() if contained else None
        options, hidden = None, []
        if contained:
            environment = environment_without_secrets(environment)
            environment |= furnish(self.folder, environment)
            mounts = keep_caches(self.folder, os.environ if env is None else env) if keeps_caches else {}
            if keeps_caches:
                environment["TORCHINDUCTOR_CACHE_DIR"] = str(inductor_cache())
        if walled:
            options = self._walls(writable, mounts)
            hidden = key_files([Path.cwd(), *projects])
        (control, their_control), (calls, their_calls) = socket.socketpair(), socket.socketpair()
        self._keeper = Channel(control)
        self._channel = Channel(calls, memory_limit_bytes // 2 if contained else None)
        self._closing = threading.Lock()
        self._called = False
        self._report: tuple[str, str] | None = None
        with their_control, their_calls:
            fork_keeper(
                modules, os.environ if env is None else env, [their_control.fileno(), their_calls.fileno()]
            )
        orders = Orders(
            target, list(prefix), environment, Path.cwd(), memory_limit_bytes, self._folder, options, hidden
        )
        self._keeper.send(tuple(orders))

    @property
    def folder(self) -> Path:
        assert self._folder is not None, "only a contained worker has a folder"
        return self._folder

    @property
    def alive(self) -> bool:
        return self._report is None and not self._keeper_speaks(0)

    def call(self, method: str, *args: object, timeout_s: float) -> Any:
        """Calls a method there. Unless it is contained, its SetupError or OSError is raised here as it is."""
        self._called = True
        self._channel.deadline = time.monotonic() + timeout_s
        try:
            self._channel.send((method, args, self._folder is not None))
            reply = self._channel.receive()
        except TimeoutError:
            raise self._died(f"did not finish within {timeout_s:.0f} s") from None
        except CodecError as error:
            raise self._died(f"answered with {error}") from None
        except (EOFError, OSError):
            ended = self._report is not None or self._keeper_speaks(_LAST_WORDS_S)
            raise self._died(None if ended else "closed its connection") from None
        match reply:
            case ("value", value):
                return value
            case ("raise", SetupError() | OSError() as raised):
                raise raised
            case ("setup", str(message)):
                raise ClaimedSetupError(message[:_ERROR_CHARACTERS])
            case ("error", str(message)):
                raise WorkerError(message[-_ERROR_CHARACTERS:])
        raise self._died("answered with a malformed value")

    def close(self) -> None:
        """Ends it and all that it started, and waits until their memory is free. Any thread may call this."""
        with self._closing:
            if self._report is not None:
                return
            self._report = "was killed", ""
            with contextlib.suppress(EOFError, OSError), self._keeper.socket, self._channel.socket:
                self._keeper.socket.shutdown(socket.SHUT_WR)
                if self._called:
                    self._keeper.deadline = time.monotonic() + _CLEARING_UP_S
                    self._report = self._keeper.receive()
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _walls(self, writable: Sequence[Path], mounts: Mapping[Path, Path]) -> list[str]:
        own = {path.resolve(): path.resolve() for path in (self.folder, lock_folder(), *writable)}
        places = {Path("/dev/shm"): self.folder / "shm", **own, **mounts}
        return [word for place, source in places.items() for word in ("--bind", str(source), str(place))]

    def _keeper_speaks(self, seconds: float) -> bool:
        poll = select.poll()
        with contextlib.suppress(ValueError):  # another thread has closed it
            poll.register(self._keeper.socket, select.POLLIN)
            return bool(poll.poll(seconds * 1000))
        return True

    def _died(self, how: str | None) -> WorkerDiedError:
        self.close()
        assert self._report is not None
        ending, last_words = self._report
        return WorkerDiedError(
            f"{how or ending}; its last output: {last_words}" if last_words else how or ending
        )
