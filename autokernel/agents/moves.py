"""The playbooks' moves that apply to a problem, and the generator's knobs that make them."""

from collections.abc import Sequence

from autokernel.agents.prompting import entries_for
from autokernel.agents.roles import Brief
from autokernel.core.knob import Knob
from autokernel.core.plan import Move


def moves_for(brief: Brief, knobs: Sequence[Knob] = ()) -> tuple[Move, ...]:
    """An LLM's moves, the most fitting first, and then the built-in coder's, which name knobs."""
    entries = entries_for(brief)
    moves = [Move(name=entry.id, text=entry.move, concern=entry.concern) for entry in entries]
    for kind, concern in {knob.kind: knob.concern for knob in knobs}.items():
        text = next((f"{entry.move} ({kind})" for entry in entries if kind in entry.knobs), f"Vary {kind}")
        names = tuple(knob.name for knob in knobs if knob.kind == kind)
        moves.append(Move(name=kind, text=text, concern=concern, knobs=names))
    return tuple(moves)
