"""The scores of a run."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from autokernel.bench.mutants.edits import KINDS
from autokernel.bench.mutants.run import Outcome


def summarise(outcomes: Sequence[Outcome], turnaround_s: Mapping[str, float]) -> dict[str, Any]:
    originals = [each for each in outcomes if each.kind == "original"]
    mutants = [each for each in outcomes if each.kind != "original"]
    changed = [each for each in mutants if each.effect == "changed"]
    groups = {
        **{f"changed: {kind}": [each for each in changed if each.kind == kind] for kind in KINDS},
        "changed: all": changed,
        "within rounding": [each for each in mutants if each.effect == "rounding"],
        "same outputs": [each for each in mutants if each.effect == "none"],
        "unmutated": originals,
    }
    return {
        "mutants": len(mutants),
        "groups": {
            name: {
                "count": len(group),
                "rejected": sum(each.rejected for each in group),
                "rejected_by_kernelbench": sum(each.rejected_by_kernelbench for each in group),
            }
            for name, group in groups.items()
        },
        "survivors": [each.model_dump() for each in changed if not each.rejected],
        # The oracle sees only outputs, on its own inputs: it misses stray accesses and hidden rows.
        "other_rejections": [
            each.model_dump() for each in outcomes if each.rejected and each.effect != "changed"
        ],
        "turnaround_s": dict(turnaround_s),
        "median_turnaround_s": statistics.median(turnaround_s.values()) if turnaround_s else None,
    }
