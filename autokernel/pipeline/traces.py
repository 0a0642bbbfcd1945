"""A session's prompts and replies with what was measured of them, for fine-tuning. Imports no torch."""

import json
from collections.abc import Iterator
from typing import Any

from autokernel.core.dialogue import Prompt
from autokernel.core.events import Proposed, Replied
from autokernel.pipeline.session import Session
from autokernel.search.candidate import Candidate


def trace_lines(session: Session) -> Iterator[str]:
    """One line of JSON for each reply, oldest first."""
    events = session.log.events()
    requests = {event.number: event for event in events if isinstance(event, Proposed)}
    replies = [event for event in events if isinstance(event, Replied)]
    last_code = {reply.number: reply for reply in replies if reply.role == "coder"}
    for replied in replies:
        unusable = replied.role == "coder" and replied is not last_code[replied.number]
        yield json.dumps(_trace(session, requests[replied.number], replied, unusable)) + "\n"


def _trace(session: Session, request: Proposed, replied: Replied, unusable: bool) -> dict[str, Any]:
    prompt, reply = Prompt.model_validate_json(session.log.get(replied.prompt)), replied.reply
    candidates = session.ledger.candidates
    candidate = None if unusable else candidates.get(request.number)
    evaluation = candidate.evaluation if candidate else None
    return {
        "candidate": request.number,
        "parent": request.parent,
        "hotspot": request.hotspot,
        "role": replied.role,
        "model": session.settings.llm_for(replied.role),
        "messages": [
            {"role": "system", "content": prompt.system},
            {"role": "user", "content": prompt.user},
            {"role": "assistant", "content": reply.text},
        ],
        **reply.model_dump(exclude={"text"}),
        "source": session.log.get(candidate.draft.source) if candidate else None,
        "evaluation": evaluation.model_dump(mode="json") if evaluation else None,
        "reward": 0.0 if unusable else _reward(candidate),
        "parent_reward": _reward(candidates.get(request.parent or 0)),
    }


def _reward(candidate: Candidate | None) -> float | None:
    """The measured speedup over eager, 0 if rejected, and None where nothing was measured."""
    evaluation = candidate.evaluation if candidate else None
    if evaluation and evaluation.rejected:
        return 0.0
    return evaluation.timing.speedup if evaluation and evaluation.timing else None
