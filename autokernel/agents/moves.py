"""The playbooks' moves that apply to a problem, and the generator's knobs that make them."""

import tokenize
from collections.abc import Sequence

from autokernel import playbooks
from autokernel.agents.roles import Brief
from autokernel.core.knob import Knob
from autokernel.core.plan import Move


def moves_for(brief: Brief, knobs: Sequence[Knob] = ()) -> tuple[Move, ...]:
    """An LLM's moves, the most fitting first, and then the built-in coder's, which name knobs."""
    hardware = f"{brief.hardware.name} {brief.hardware.vector_isa} {brief.target or ''}"
    with tokenize.open(brief.hotspot.problem.path) as problem:
        entries = playbooks.retrieve(
            brief.backend, brief.playbooks, hardware=hardware, problem=problem.read()
        )
    moves = [Move(name=entry.id, text=entry.move, concern=entry.concern) for entry in entries]
    for kind, concern in {knob.kind: knob.concern for knob in knobs}.items():
        text = next((f"{entry.move} ({kind})" for entry in entries if kind in entry.knobs), f"Vary {kind}")
        names = tuple(knob.name for knob in knobs if knob.kind == kind)
        moves.append(Move(name=kind, text=text, concern=concern, knobs=names))
    return tuple(moves)
