"""What a try has cost of late."""

import statistics
from collections import deque

_REMEMBERED = 15


class Costs:
    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_REMEMBERED)
        self._dollars: deque[float] = deque(maxlen=_REMEMBERED)

    def add(self, seconds: float, dollars: float) -> None:
        self._seconds.append(seconds)
        self._dollars.append(dollars)

    def relative_to(self, typical: "Costs") -> float:
        """Seconds and dollars weigh the same, each as a multiple of what is typical in the session."""
        multiples = []
        for own, all_tries in ((self._seconds, typical._seconds), (self._dollars, typical._dollars)):
            if usual := statistics.median_low(all_tries or [0.0]):
                # The usual cost counts as a sample, since one try may also have started a worker.
                multiples.append(max(0.1, statistics.median_low([*own, usual]) / usual))
        return statistics.fmean(multiples or [1.0])
