"""Starts a session from what earlier ones found, and keeps what it finds. Imports no torch."""

import math
from datetime import UTC, datetime

from autokernel.core.errors import SetupError
from autokernel.core.events import Recalled
from autokernel.core.plan import Recollection, Winner
from autokernel.core.profile import Hotspot, Profile
from autokernel.core.progress import Progress
from autokernel.pipeline.session import Session
from autokernel.search.front import Front
from autokernel.search.lessons import lessons
from autokernel.store.memory import Memory, keep, memories

_LESSONS = 8  # for one region


def recall(session: Session, progress: Progress) -> None:
    """Logs what the library knows of the hotspots, once for each profile. A winner is only a candidate."""
    profile = session.profile
    if profile is None or session.ledger.recalled:
        return
    try:
        known = [
            memory for memory in memories(_hardware(profile)) if memory.backend in session.settings.backends
        ]
    except SetupError as error:
        return progress.note(f"{error}\nThe search goes on without it.")
    found = {
        front.hotspot.id: recollection
        for front in session.ledger.fronts.values()
        if (recollection := _recollect(session, front, known))
    }
    session.record(Recalled(hotspots=found))
    if winners := sum(each.winner is not None for each in found.values()):
        progress.note(f"Earlier sessions left kernels for {winners} of these hotspots, to be checked again.")


def remember(session: Session, progress: Progress) -> None:
    """Keeps each hotspot's fastest timed kernel, and its lessons."""
    try:
        for front in session.ledger.fronts.values():
            if memory := _memory_of(session, front):
                recalled = (each for each in front.candidates if each.request.task == "recall")
                _keep(memory, {session.log.get(each.draft.source) for each in recalled})
    except SetupError as error:
        progress.note(f"{error}\nThis session's kernels are not kept for later ones.")


def _recollect(session: Session, front: Front, known: list[Memory]) -> Recollection | None:
    assert session.profile is not None
    hotspot, likeness = front.hotspot, _likeness(front.hotspot, session.profile)
    if same := [memory for memory in known if memory.region == hotspot.id]:
        recollection = max(same, key=_speedup).recollection
        winner = recollection.winner
        if winner and winner.source:
            winner = winner.model_copy(update={"source": session.log.put(winner.source)})
    elif similar := [memory for memory in known if memory.likeness == likeness]:
        memory = min(similar, key=lambda memory: abs(math.log(memory.size / _size(hotspot))))
        recollection, winner = Recollection(lessons=memory.recollection.lessons), memory.recollection.winner
        # Another shape has other defaults, so only the departures from them carry over.
        changes = {"source": None, "choices": memory.changes}
        winner = winner.model_copy(update=changes) if winner and memory.changes else None
    else:
        return None
    # The user's own kernel has a signature to keep, which a remembered one need not have.
    if session.settings.start_from is not None or (winner and winner.source in front.by_source):
        winner = None
    return recollection.model_copy(update={"winner": winner})


def _memory_of(session: Session, front: Front) -> Memory | None:
    assert session.profile is not None
    best, hotspot = front.archive.best, front.hotspot
    if best is None or front.best is None:
        return None
    choices = best.draft.choices
    winner = Winner(
        backend=best.backend,
        source=session.log.get(best.draft.source),
        choices=choices,
        speedup=front.best.speedup,
    )
    defaults = {knob.name: knob.values[0] for knob in front.grounds[best.backend].knobs or ()}
    return Memory(
        region=hotspot.id,
        hardware=_hardware(session.profile),
        backend=best.backend,
        name=hotspot.name,
        likeness=_likeness(hotspot, session.profile),
        size=_size(hotspot),
        shapes=hotspot.shapes,
        model=session.settings.model_path.name,
        saved=datetime.now(UTC),
        recollection=Recollection(
            winner=winner,
            lessons=tuple(lessons(front)),
            stale={str(pair): tries for pair, tries in front.stale.items()},
        ),
        changes={
            name: value for name, value in (choices or {}).items() if defaults.get(name, value) != value
        },
    )


def _keep(memory: Memory, verified_again: set[str]) -> None:
    def merge(old: Memory, new: Memory) -> Memory:
        """An old winner stays if it is faster by its record and has not lost in this session."""
        before, now = old.recollection.winner, new.recollection.winner
        assert now is not None
        unbeaten = (
            before and before.source not in {*verified_again, now.source} and before.speedup > now.speedup
        )
        kept = old if unbeaten else new
        both = tuple(dict.fromkeys(new.recollection.lessons + old.recollection.lessons))[:_LESSONS]
        return kept.model_copy(
            update={
                "recollection": kept.recollection.model_copy(update={"lessons": both}),
                "changes": old.changes if before and before.source == now.source else kept.changes,
            }
        )

    keep(memory, merge)


def _speedup(memory: Memory) -> float:
    return memory.recollection.winner.speedup if memory.recollection.winner else 0.0


def _hardware(profile: Profile) -> str:
    """Without the version of torch: after an upgrade, old winners are worth verifying again."""
    hardware = profile.hardware
    return f"{hardware.name}, {hardware.details}"


def _likeness(hotspot: Hotspot, profile: Profile) -> str:
    return f"{hotspot.grain} {profile.dtype} {hotspot.name}"


def _size(hotspot: Hotspot) -> int:
    return max(1, hotspot.flops + hotspot.bytes)
