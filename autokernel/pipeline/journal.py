"""Logs a search's steps from several threads, each with the time that has passed."""

import math
import threading
import time
from typing import cast

from autokernel.core.events import Event, Step
from autokernel.pipeline.session import Session


class Journal:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._clock = time.monotonic()
        # Whoever reads or changes the session holds this. It is notified after every step.
        self.lock = threading.Condition()

    def record(self, step: Step, work_s: float = 0.0) -> None:
        with self.lock:
            now = time.monotonic()
            timed = step.model_copy(update={"seconds": now - self._clock, "work_s": work_s})
            self._session.record(cast(Event, timed))
            self._clock = now
            self.lock.notify_all()

    @property
    def seconds_left(self) -> float:
        minutes = self._session.scheduler.limits.minutes
        if minutes is None:
            return math.inf
        return (minutes - self._session.ledger.spent.minutes) * 60 - (time.monotonic() - self._clock)
