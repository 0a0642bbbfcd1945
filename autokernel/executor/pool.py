"""Hands out this machine's slots."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from autokernel.executor.slot import Slot


class Pool:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self._free = list(slots)  # the longest idle first
        self._has_seen: dict[Slot, set[object]] = {slot: set() for slot in slots}
        self._changed = threading.Condition()
        self._entrance = threading.Lock()

    @contextlib.contextmanager
    def one(self, problem: object) -> Iterator[Slot]:
        """A slot that has seen the problem still knows the reference's answers."""
        with self._entrance, self._changed:
            self._changed.wait_for(lambda: self._free)
            slot = max(self._free, key=lambda each: problem in self._has_seen[each])
            self._free.remove(slot)
            self._has_seen[slot].add(problem)
        try:
            yield slot
        finally:
            with self._changed:
                self._free.append(slot)
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[Slot]:
        """A slot beside which the others hold no memory."""
        with self._entrance:
            with self._changed:
                self._changed.wait_for(lambda: len(self._free) == len(self.slots))
            self.rest()
            yield self.slots[0]

    def rest(self) -> None:
        for slot in self.slots:
            slot.rest()
            self._has_seen[slot].clear()
