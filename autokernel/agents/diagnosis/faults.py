"""Rules that name the fault of a rejected candidate."""

import re

from autokernel.core.dialogue import Advice
from autokernel.core.evaluation import Evaluation, Stage

_REMEDY_BY_SYMPTOM = {
    r"did not finish": "Look for a loop that never ends, or a wait that some thread never reaches.",
    r"crashed \(": "Check every index against its buffer's size, above all in the last tile and thread.",
    r"illegal (memory access|address)|misaligned address": (
        "Mask every load and store against its buffer's size, and align vector accesses to their width."
    ),
    r"OutOfResources|, and \w+ allows \d+": "Use smaller tiles, or fewer stages or warps.",
    r"out of memory|used more than .* of memory": "Work tile by tile in small scratch buffers.",
    r"[Ee]rror: ": "Mend the first error that the message names.",
}
_REMEDY_BY_STAGE: dict[Stage | None, str] = {
    "smoke": "Follow the reference step by step: arguments, strides, order of operations and results.",
    "shapes": "Handle sizes that are no multiple of the tile or the vector, and fewer rows than threads.",
    "stability": "Subtract the maximum before exp, centre before squaring, and keep full precision.",
    "determinism": "Give each output element to one thread, and write all scratch before reading it.",
    "edges": "Treat zeros, infinities, NaN and masked rows as the reference does.",
}


def name_fault(evaluation: Evaluation) -> Advice:
    remedies = (text for symptom, text in _REMEDY_BY_SYMPTOM.items() if re.search(symptom, evaluation.reason))
    return Advice(
        kind="repair",
        finding=f"Rejected at the {evaluation.stage} stage: {_telling_line(evaluation.reason)}",
        remedy=next(remedies, _REMEDY_BY_STAGE[evaluation.stage]),
    )


def _telling_line(reason: str) -> str:
    """The first error of a compiler's output or a traceback, or else the first line."""
    lines = reason.strip().splitlines() or [""]
    errors = (line for line in lines if re.search(r"[Ee]rror: .*[^:\s]\s*$", line))
    return next(errors, lines[0]).strip()[:300]
