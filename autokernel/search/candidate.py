"""A finished candidate, and its place in its family."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Backend, Evaluation
from autokernel.core.events import Generated, Proposed
from autokernel.core.knob import Choices
from autokernel.core.measurement import Timing

IMPROVEMENT = 1.02  # less is within the noise of a timing


@dataclass(eq=False)
class Candidate:
    request: Proposed
    draft: Generated
    backend: Backend
    base: "Candidate | None" = field(default=None, repr=False)  # its nearest ancestor that was not rejected
    depth: int = 0  # correct ancestors
    failures: int = 0  # rejected ancestors since `base`
    evaluation: Evaluation | None = None  # None until it has been evaluated on this hardware
    advice: Advice | None = None
    asked_for: str | None = None  # the judge's remedy for `base`

    @property
    def number(self) -> int:
        return self.request.number

    @property
    def accepted(self) -> bool:
        return self.evaluation is not None and self.evaluation.accepted

    @property
    def rejected(self) -> bool:
        return self.evaluation is not None and self.evaluation.rejected

    @property
    def timing(self) -> Timing | None:
        return self.evaluation.timing if self.evaluation else None

    @property
    def fitness(self) -> float:
        """For ranking: a paired speedup, which drift moves less than a time. Untimed candidates come last."""
        return timing.standing if (timing := self.timing) else 0.0

    @property
    def speedup(self) -> float | None:
        """For reporting: as it was measured against the eager region."""
        return self.timing.speedup if self.timing else None

    @property
    def gain(self) -> float | None:
        """The logarithm of its speed over its base's, if both are timed."""
        if self.base and self.base.fitness and self.fitness:
            return math.log(self.fitness / self.base.fitness)
        return None

    @property
    def changes(self) -> Choices:
        """The generator's choices in which it differs from its base."""
        before = self.base and self.base.draft.choices
        after = (self.draft.choices or {}) if before else {}
        return {name: value for name, value in after.items() if before and before.get(name) != value}

    @property
    def reward(self) -> float:
        """From 0 for a failure to 1 for a gain of a tenth. It has no unit."""
        if self.rejected:
            return 0.0
        gain = self.gain
        return 0.3 if gain is None else min(1.0, max(0.1, 0.3 + 7 * gain))

    def ancestry(self, candidates: "Mapping[int, Candidate]") -> "list[Candidate]":
        """From its first ancestor to itself."""
        line = [self]
        while (parent := line[-1].request.parent) is not None:
            line.append(candidates[parent])
        return line[::-1]

    def descend_from(self, parent: "Candidate") -> None:
        if parent.rejected:
            self.asked_for = parent.asked_for
        self.depth = parent.depth + parent.accepted
        self.base, self.failures = (parent.base, parent.failures + 1) if parent.rejected else (parent, 0)
