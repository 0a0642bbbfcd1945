"""One sentence on what a session or a race came to. Imports no torch."""

from statistics import median

from autokernel.core.race import ModelVerdict
from autokernel.pipeline.session import Session


def outcome(session: Session) -> str:
    """One sentence: what there is to export, or why there is nothing."""
    if session.result:
        return tell_verdict(session.result.verdict)
    if not session.finished:
        return "There is no result yet: the session has not reached its final race."
    fronts = session.ledger.fronts.values()
    if any(front.best for front in fronts):
        return "No set of the kernels found could be assembled into a faster model."
    if any(front.correct for front in fronts):
        return "The correct kernels are untimed, since Triton ran in its interpreter. They get no patch."
    if any(each.evaluation and not each.evaluation.ran for each in session.ledger.candidates.values()):
        return "The CUDA kernels were compiled, but not run. On that GPU, resume checks and times them."
    if not fronts:
        notes = session.profile.notes if session.profile else ()
        return "\n".join(["Found no region that a kernel could replace.", *notes])
    return "No correct kernel was found."


def left_to_pytorch(session: Session) -> tuple[str, ...]:
    """What capture left out, and the hotspots that got no correct kernel, each with its reason."""
    found = list(session.profile.notes if session.profile else ())
    for front in session.ledger.fronts.values():
        if not front.correct and front.hotspot.grain == "fine":
            reasons = dict.fromkeys(filter(None, map(front.why_done, front.pairs)))
            why = "; ".join(reasons) or "the budget ended before it had a correct kernel"
            found.append(f"{front.hotspot.name}, {front.hotspot.share:.1%} of eager's time: {why}")
    return tuple(found)


def tell_verdict(verdict: ModelVerdict) -> str:
    race = verdict.race
    if not verdict.accepted:
        return f"The patched model failed its check: {verdict.reason}"
    if race is None:
        return f"The patched model passed its check, but was not raced: {verdict.reason}"
    low, high = race.interval
    figures = (
        f"{race.optimized_ms:.4g} ms against {median(race.samples_ms[race.best_baseline]):.4g} ms, "
        f"a speedup of {race.speedup:.2f}x (95% interval {low:.2f} to {high:.2f})"
    )
    if race.compile_ms is None:
        why = "; ".join(dict.fromkeys(race.skipped.values()))
        return f"No torch.compile baseline ran, so there is no verified win: {why}"
    if race.won:
        return f"The patched model beats the best baseline, {race.best_baseline}: {figures}."
    if high < 1:
        return f"The patched model loses to {race.best_baseline}, which is faster: {figures}."
    return f"The patched model is not measurably faster than {race.best_baseline}: {figures}."
