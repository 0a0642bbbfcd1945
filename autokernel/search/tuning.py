"""Which candidate's declared constants are being tuned, and for how long."""

import math
from dataclasses import dataclass

from autokernel.search.candidate import Candidate

TRIALS = 8  # settings for one candidate
_WORTH_TUNING = 0.8  # of the best kernel's speed


@dataclass
class Tuning:
    base: Candidate
    asked: int = 0
    exhausted: bool = False

    @property
    def wants_more(self) -> bool:
        settings = math.prod(len(values) for values in (self.base.draft.tunables or {}).values())
        return not self.exhausted and self.asked < min(TRIALS, settings - 1)


def worth_tuning(candidate: Candidate, best: Candidate | None) -> bool:
    return best is not None and candidate.fitness >= _WORTH_TUNING * best.fitness > 0
