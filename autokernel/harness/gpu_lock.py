"""Who may use a GPU, among one user's processes: any number that check, or one that times.

A timing that waits goes before checks that have yet to start. So they take turns in batches.
"""

import contextlib
import fcntl
import functools
from collections.abc import Iterator

import torch

from autokernel.sandbox.folder import lock_folder


class GpuLock:
    """For one thread. Its holder may take it again, and may time in the middle of a check."""

    def __init__(self, uuid: str) -> None:
        # Locks end with their process, however that ends.
        self._device, self._queue = (
            (lock_folder() / f"{uuid}.{name}").open("a") for name in ("lock", "queue")
        )
        self._mode = fcntl.LOCK_UN

    def shared(self) -> contextlib.AbstractContextManager[None]:
        return self._held(fcntl.LOCK_SH if self._mode == fcntl.LOCK_UN else self._mode)

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        return self._held(fcntl.LOCK_EX)

    @contextlib.contextmanager
    def _held(self, mode: int) -> Iterator[None]:
        before = self._mode
        try:
            self._change(mode)
            yield
        finally:
            self._change(before)

    def _change(self, mode: int) -> None:
        if mode == self._mode:
            return
        self._mode = fcntl.LOCK_UN
        fcntl.flock(self._device, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        if mode != fcntl.LOCK_UN:
            # Timings share the queue for as long as they wait and run. A check needs it empty.
            fcntl.flock(self._queue, fcntl.LOCK_SH if mode == fcntl.LOCK_EX else fcntl.LOCK_EX)
            fcntl.flock(self._device, mode)
            if mode == fcntl.LOCK_SH:
                fcntl.flock(self._queue, fcntl.LOCK_UN)
        self._mode = mode


_locks = functools.cache(GpuLock)


def exclusive(device: torch.device | None) -> contextlib.AbstractContextManager[None]:
    return _lock_of(device).exclusive() if device and device.type == "cuda" else contextlib.nullcontext()


def shared(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return _lock_of(device).shared() if device.type == "cuda" else contextlib.nullcontext()


def _lock_of(device: torch.device) -> GpuLock:
    return _locks(str(torch.cuda.get_device_properties(device).uuid))
