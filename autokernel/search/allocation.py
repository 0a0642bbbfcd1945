"""Ranks hotspots by the whole model's expected gain for the seconds and dollars of one more try."""

from autokernel.core.events import Pair
from autokernel.search.front import Front
from autokernel.search.ledger import Ledger

_STALE_DISCOUNT = 0.7
_COARSE_DISCOUNT = 0.5
_LEAST_HEADROOM = 0.05  # of the time to beat, since floors are rough


def ranked(ledger: Ledger, pair: Pair) -> list[Front]:
    """The fronts that are open to a pair, the most promising first."""

    def promise(front: Front) -> float:
        hotspot, best_ms = front.hotspot, ledger.best_ms(front)
        gain_ms = hotspot.calls * max(best_ms - hotspot.floor_ms, _LEAST_HEADROOM * best_ms)
        # An open request counts as a try that failed, so that parallel requests spread out.
        tries = front.stale[pair] + sum(front.open[pair, backend] for backend in front.grounds)
        gain_ms *= _STALE_DISCOUNT**tries * (_COARSE_DISCOUNT if hotspot.grain == "coarse" else 1)
        return gain_ms / front.costs[pair].relative_to(ledger.costs[pair])

    return sorted((f for f in ledger.fronts.values() if not f.why_done(pair)), key=promise, reverse=True)
