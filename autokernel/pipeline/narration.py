"""One line of progress for each thing that a search finishes."""

from autokernel.core.evaluation import Evaluation
from autokernel.core.events import Proposed
from autokernel.core.measurement import Counters
from autokernel.core.progress import Progress
from autokernel.pipeline.status import CODERS
from autokernel.search.ledger import Ledger

_AUTHORS = {"given": "your kernel", "recall": "from memory", "tune": "tuned"}


class Narrator:
    def __init__(self, ledger: Ledger, progress: Progress) -> None:
        self._ledger = ledger
        self._progress = progress
        self._warned: set[str] = set()

    def judged(self, request: Proposed, evaluation: Evaluation) -> None:
        self._progress.note(f"[{self._ledger.spent.candidates}] {self._label(request)}: {_tell(evaluation)}")
        for warning in (*evaluation.warnings, *(evaluation.timing.flags if evaluation.timing else ())):
            self._once(f"Note: {_one_line(warning, 400)}")

    def declined(self, request: Proposed, reason: str) -> None:
        self._progress.note(f"{self._label(request)}: {_one_line(reason)}")

    def counted(self, counters: Counters) -> None:
        if counters.unavailable:
            self._once(
                f"{counters.unavailable}\nThe judge goes on with the roofline and the compiler's report."
            )

    def _once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._progress.note(text)

    def _label(self, request: Proposed) -> str:
        author = _AUTHORS.get(request.task) or CODERS[request.pair]
        return f"{self._ledger.fronts[request.hotspot].hotspot.name}, {author}"


def _one_line(text: str, most: int = 200) -> str:
    return " ".join(text.split())[:most]


def _tell(evaluation: Evaluation) -> str:
    if evaluation.rejected:
        return f"rejected at {evaluation.stage}: {_one_line(evaluation.reason)}"
    if not evaluation.ran:
        return "compiled, not run"
    if evaluation.timing is None:
        return "correct, untimed"
    return f"correct, {evaluation.timing.candidate_ms:.3g} ms, {evaluation.timing.speedup:.3g}x eager"
