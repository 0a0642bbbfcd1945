"""Which candidate's declared constants are being tuned, and for how long."""

import math
from dataclasses import dataclass

from autokernel.search.candidate import Candidate

TRIALS = 8  # settings for one candidate
_WORTH_TUNING = 0.8  # of the best kernel's speed


@dataclass
class Tuning:
    base: Candidate
    fitness: float  # of its best setting so far
    asked: int = 0
    exhausted: bool = False

    def wants_more(self, best: Candidate | None) -> bool:
        if best is None or not self.fitness >= _WORTH_TUNING * best.fitness > 0:
            return False
        settings = math.prod(len(values) for values in (self.base.draft.tunables or {}).values())
        return not self.exhausted and self.asked < min(TRIALS, settings - 1)
