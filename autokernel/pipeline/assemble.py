"""Picks the kernels that make the whole model fastest. A kernel's time alone only orders the trials."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autokernel.core.measurement import Timing
from autokernel.core.profile import Hotspot, Profile
from autokernel.core.progress import Progress
from autokernel.harness.timing import paired_speedup
from autokernel.patch.kernel_files import Selection, kernel_files, stands_alone, substitute_files
from autokernel.pipeline.verify import Trials
from autokernel.sandbox.worker import WorkerError

_TRIALS_S = 12  # no further race of kernels starts after this long
_GPU_TRIALS_S = 30  # each trial there loads kernels and records a graph first
_RACE_S = 1.5
_RUNNERS_UP = 2
_DOUBT = 0.1  # how far a time in the model may differ from the time alone
_SMALLEST_STAKE = 0.004  # of the model's time; a race cannot resolve less
_INDUCTOR_SHARE = 0.03  # of eager's time, left uncovered
_INDUCTOR_PIECES = 60  # uncovered regions; each may cost a compilation, here and at the patch's first call
_GPU_INDUCTOR_PIECES = 400


class Elite(NamedTuple):
    source: str
    timing: Timing
    pinned: bool = False  # the user chose it


class _Change(NamedTuple):
    stake_ms: float  # the most that it might save per call of the model
    hotspot: Hotspot
    source: str | None  # None leaves the hotspot to PyTorch


def assemble(
    model_path: Path, profile: Profile, elites: Mapping[str, Sequence[Elite]], progress: Progress
) -> dict[str, str]:
    """The kernel files of the best set. `elites` has each hotspot's candidates, fastest first."""
    usable = {
        name: [elite for elite in found if stands_alone(elite.source)] for name, found in elites.items()
    }
    usable = {name: found for name, found in usable.items() if found}
    if any(hotspot.substitution for hotspot in profile.hotspots):  # they have no neighbours to be tried with
        best = {name: found[0] for name, found in usable.items() if found[0].timing.won or found[0].pinned}
        return substitute_files(profile, {name: elite.source for name, elite in best.items()})
    hotspots = [hotspot for hotspot in profile.hotspots if hotspot.id in usable]
    pinned = {name for name, found in usable.items() if found[0].pinned}
    with progress.step("Assembling the winners"), Trials(model_path, profile) as trials:
        on_gpu = profile.hardware.device == "cuda"
        first = [h for h in hotspots if h.grain == "fine" or h.id in pinned] or hotspots
        if on_gpu:
            first = _faster_alone(profile, usable, pinned) or first[-1:]
        selection = _correct_subset(trials, profile, [(h, usable[h.id][0].source) for h in first], progress)
        # Before the kernels race: in a model that waits for launches, their times would not show.
        replayed = selection._replace(replay=True)
        if on_gpu and _is_better(trials, profile, replayed, selection):
            selection = replayed
        deadline = time.monotonic() + (_GPU_TRIALS_S if on_gpu else _TRIALS_S)
        changed = set(pinned)
        for change in _changes(profile, usable, selection):
            if time.monotonic() > deadline:
                break
            challenger = selection.choosing(change.hotspot.id, change.source)
            if change.hotspot.id not in changed and _is_better(trials, profile, challenger, selection):
                selection = challenger
                changed.add(change.hotspot.id)
        compiled = selection._replace(inductor=True)
        if _is_worth_compiling(profile, selection) and _is_better(trials, profile, compiled, selection):
            selection = compiled
        if on_gpu:
            selection = _yielding_to_inductor(trials, profile, selection, pinned)
    return kernel_files(profile, selection)


def _faster_alone(profile: Profile, elites: Mapping[str, Sequence[Elite]], pinned: set[str]) -> list[Hotspot]:
    """The kernels that beat eager, and the blocks that beat their parts. On a GPU those times carry over."""
    best_ms = {
        h.id: h.eager_ms / max(1, elites[h.id][0].timing.speedup if h.id in elites else 1)
        for h in profile.hotspots
    }
    return [
        h
        for h in profile.hotspots
        if h.id in pinned
        or best_ms[h.id] < min(h.eager_ms, sum(map(best_ms.__getitem__, h.parts)) or math.inf)
    ]


def _yielding_to_inductor(
    trials: Trials, profile: Profile, selection: Selection, pinned: set[str]
) -> Selection:
    """Kernels were measured against eager. Inductor may do better."""
    deadline = time.monotonic() + _GPU_TRIALS_S
    for hotspot in sorted(profile.hotspots, key=lambda hotspot: -hotspot.share):
        if hotspot.id in selection.sources.keys() - pinned and time.monotonic() < deadline:
            without = selection.choosing(hotspot.id, None)._replace(inductor=True)
            if _is_worth_compiling(profile, without) and _is_better(trials, profile, without, selection):
                selection = without
    return selection


def _correct_subset(
    trials: Trials, profile: Profile, wanted: Sequence[tuple[Hotspot, str]], progress: Progress
) -> Selection:
    everything = Selection({hotspot.id: source for hotspot, source in wanted})
    if trials.check(kernel_files(profile, everything)) is None:
        return everything
    selection = Selection({})
    for hotspot, source in wanted:
        if fault := trials.check(kernel_files(profile, selection.choosing(hotspot.id, source))):
            progress.note(f"Left {hotspot.name} to PyTorch. With its kernel in the whole model: {fault}")
        else:
            selection = selection.choosing(hotspot.id, source)
    return selection


def _is_worth_compiling(profile: Profile, selection: Selection) -> bool:
    if profile.entry_modules:  # it would compile again for each size
        return False
    covered = {name for h in profile.hotspots if h.id in selection.sources for name in (h.id, *h.parts)}
    left = [hotspot for hotspot in profile.hotspots if hotspot.grain == "fine" and hotspot.id not in covered]
    share, pieces = sum(hotspot.share for hotspot in left), sum(len(hotspot.occurrences) for hotspot in left)
    if profile.hardware.device == "cuda":  # shares are of the wall time, most of which may be idle
        busy = sum(hotspot.share for hotspot in profile.hotspots if hotspot.grain == "fine")
        return share >= _INDUCTOR_SHARE * busy and pieces <= _GPU_INDUCTOR_PIECES
    return share >= _INDUCTOR_SHARE and pieces <= _INDUCTOR_PIECES


def _changes(profile: Profile, elites: Mapping[str, Sequence[Elite]], chosen: Selection) -> list[_Change]:
    """What is worth a race against the `chosen` fine kernels, the largest stake first."""

    def cost_ms(hotspot: Hotspot, elite: Elite | None) -> float:
        return hotspot.eager_ms / (elite.timing.speedup if elite else 1)

    best_ms = {
        h.id: cost_ms(h, elites[h.id][0] if h.id in chosen.sources else None) for h in profile.hotspots
    }
    model_ms = sum(
        best_ms[hotspot.id] * hotspot.calls for hotspot in profile.hotspots if hotspot.grain == "fine"
    )
    changes = []
    for hotspot in (hotspot for hotspot in profile.hotspots if hotspot.id in elites):
        rivals: list[Elite | None]
        if hotspot.grain == "coarse":
            current_ms, rivals = sum(best_ms[part] for part in hotspot.parts), [elites[hotspot.id][0]]
        elif hotspot.id not in chosen.sources:
            current_ms, rivals = best_ms[hotspot.id], [*elites[hotspot.id][:_RUNNERS_UP]]
        else:
            current_ms, rivals = best_ms[hotspot.id], [*elites[hotspot.id][1 : 1 + _RUNNERS_UP], None]
        for rival in rivals:
            stake_ms = hotspot.calls * (current_ms - cost_ms(hotspot, rival) * (1 - _DOUBT))
            if stake_ms > _SMALLEST_STAKE * model_ms:
                changes.append(_Change(stake_ms, hotspot, rival.source if rival else None))
    return sorted(changes, key=lambda change: -change.stake_ms)


def _is_better(trials: Trials, profile: Profile, challenger: Selection, holder: Selection) -> bool:
    variants = {"holder": kernel_files(profile, holder), "challenger": kernel_files(profile, challenger)}
    if not variants["challenger"] or variants["challenger"] == variants["holder"]:
        return False
    try:
        times = trials.race(variants, _RACE_S)
    except WorkerError:
        return False
    _, (at_least, _) = paired_speedup(times["holder"], times["challenger"])
    return at_least > 1 and trials.check(variants["challenger"]) is None
