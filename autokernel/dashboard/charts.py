"""Figures for plotly.js. A colour is a variable of the style sheet, and a point's `customdata` is a page.

Plotly reads tags in its labels, so all text is escaped. Pages load it with scatter traces alone.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from typing import Any

from autokernel.core.profile import Ceilings
from autokernel.dashboard.history import History
from autokernel.dashboard.wording import duration, figure, label, origin, speed, verdict
from autokernel.search.candidate import Candidate
from autokernel.search.front import Front

Figure = dict[str, Any]

COLOURS = 8  # that can be told apart
_LABELLED = 30  # candidates in a tree that has room for their numbers
_MARKERS = {
    "untimed": {"color": "var(--series-1)", "symbol": "circle-open"},
    "rejected": {"color": "var(--bad)", "symbol": "x"},
    "not run": {"color": "var(--faint)", "symbol": "square-open"},
    "not checked here": {"color": "var(--faint)", "symbol": "diamond-open"},
}


def progress(history: History, fronts: Sequence[Front]) -> Figure | None:
    """The best kernel's speedup over the minutes of search, at each of these hotspots."""
    traces = [
        _leads(history, front, colour) | {"name": escape(label(front.hotspot))}
        for front, colour in zip(fronts, _colours(), strict=False)
        if front.best
    ]
    return _over_time(traces, legend=False) if traces else None


def attempts(history: History, front: Front) -> Figure | None:
    """Every timed candidate of one hotspot, under the line of the best."""
    timed = [candidate for candidate in front.candidates if candidate.timing]
    if not timed:
        return None
    points = _points(timed, [history.minutes[c.number] for c in timed], [c.speedup for c in timed])
    marker = {"color": "var(--faint)", "size": 8, "opacity": 0.7}
    best = _leads(history, front, "var(--accent)")
    return _over_time([points | {"name": "timed", "marker": marker}, best | {"name": "best"}], legend=True)


def roofline(ceilings: Ceilings, fronts: Sequence[Front]) -> Figure | None:
    """Each hotspot from eager, a ring, to its best kernel, a dot."""
    traces = [
        _way_up(front, colour)
        for front, colour in zip(fronts, _colours(), strict=False)
        if front.hotspot.flops and front.hotspot.bytes
    ]
    if not traces:
        return None
    peak = ceilings.flops_per_s / 1e9
    rates = {"cache": ceilings.cache_bytes_per_s / 1e9, "memory": ceilings.memory_bytes_per_s / 1e9}
    marks = [trace["x"][0] for trace in traces] + [peak / rate for rate in rates.values()]
    left, right = min(marks) / 2.5, max(marks) * 2.5
    roofs = [
        {
            "x": [left, peak / rate, right],
            "y": [left * rate, peak, peak],
            "mode": "lines",
            "line": {"color": "var(--muted)", "width": 1.5, "dash": "dot" if name == "cache" else "solid"},
            "name": f"{name}: {figure(rate)} GB/s, up to {figure(peak)} GFLOP/s",
            "hoverinfo": "skip",
        }
        for name, rate in rates.items()
    ]
    heights = [peak, *(y for trace in traces for y in trace["y"])]
    layout = {
        "xaxis": _log_axis("FLOP per byte", left, right),
        "yaxis": _log_axis("GFLOP/s", min(heights) / 2, max(heights) * 1.4),
        "showlegend": True,
    }
    return {"data": roofs + traces, "layout": layout}


def family_tree(front: Front) -> Figure | None:
    """Each candidate to the right of its parent."""
    if not front.candidates:
        return None
    places = _lay_out(front.candidates)
    by_verdict = defaultdict(list)
    for candidate in front.candidates:
        by_verdict[verdict(candidate)].append(candidate)
    traces = [_edges(front.candidates, places) | {"line": {"color": "var(--edge)", "width": 1}}]
    if front.best and front.archive.best:
        line = front.archive.best.ancestry({candidate.number: candidate for candidate in front.candidates})
        style = {"line": {"color": "var(--accent)", "width": 2.5}, "name": "way to the best"}
        traces.append(_edges(line, places) | style | {"showlegend": True})
    roomy = len(places) <= _LABELLED
    for name, group in by_verdict.items():
        marker = _MARKERS.get(name) or _by_speed(group)
        xs, ys = zip(*(places[candidate.number] for candidate in group), strict=True)
        points = _points(group, xs, ys) | {"name": name, "marker": {"size": 13 if roomy else 7, **marker}}
        labels = {"text": [f"#{c.number}" for c in group], "textposition": "top right", "cliponaxis": False}
        traces.append(points | labels | {"mode": "markers+text"} if roomy else points)
    generations = max(x for x, _ in places.values())
    layout = {
        "xaxis": {"title": {"text": "Generation"}, "dtick": 1 + generations // 15, "showgrid": False},
        "yaxis": {"visible": False, "autorange": "reversed"},
        "margin": {"l": 8, "r": 8, "t": 8, "b": 42},
        "showlegend": True,
    }
    return {"data": traces, "layout": layout}


def _colours() -> list[str]:
    return [f"var(--series-{number})" for number in range(1, COLOURS + 1)]


def _points(candidates: Sequence[Candidate], xs: Sequence[float], ys: Sequence[float | None]) -> Figure:
    return {
        "x": xs,
        "y": ys,
        "mode": "markers",
        "hoverinfo": "text",
        "hovertext": [f"#{c.number} ({origin(c)}): {speed(c)}" for c in candidates],
        "customdata": [f"candidate/{candidate.number}" for candidate in candidates],
    }


def _leads(history: History, front: Front, colour: str) -> Figure:
    leads = history.leads[front.hotspot.id]
    leaders = [lead.candidate for lead in (*leads, leads[-1])]  # the last one holds until now
    minutes = [*(lead.minutes for lead in leads), history.ledger.spent.minutes]
    return _points(leaders, minutes, [leader.speedup for leader in leaders]) | {
        "mode": "lines+markers",
        "hoverinfo": "text+name",
        "line": {"color": colour, "shape": "hv", "width": 2},
        "marker": {"size": [7] * len(leads) + [0], "opacity": 1, "line": {"width": 0}},
    }


def _over_time(traces: list[Figure], *, legend: bool) -> Figure:
    eager = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1}
    layout = {
        "xaxis": {"title": {"text": "Minutes of search"}, "rangemode": "tozero"},
        "yaxis": {
            "title": {"text": "Speedup over the eager region"},
            "ticksuffix": "x",
            "rangemode": "tozero",
        },
        "shapes": [eager | {"line": {"color": "var(--muted)", "width": 1, "dash": "dash"}}],
        "showlegend": legend,
    }
    return {"data": traces, "layout": layout}


def _way_up(front: Front, colour: str) -> Figure:
    hotspot, best = front.hotspot, front.best
    times = {"eager": best.reference_ms, "best": best.candidate_ms} if best else {"eager": hotspot.eager_ms}
    rates = [hotspot.flops / ms / 1e6 for ms in times.values()]
    return {
        "x": [hotspot.flops / hotspot.bytes] * len(times),
        "y": rates,
        "mode": "lines+markers",
        "line": {"color": colour, "width": 1.5},
        "marker": {"color": colour, "size": 10, "symbol": ["circle-open", "circle"][: len(times)]},
        "hoverinfo": "text",
        "hovertext": [
            f"{escape(label(hotspot))}<br>{side}: {duration(ms)}, {figure(rate)} GFLOP/s"
            for (side, ms), rate in zip(times.items(), rates, strict=True)
        ],
        "customdata": [f"hotspot/{hotspot.id}"] * len(times),
        "showlegend": False,
    }


def _log_axis(title: str, low: float, high: float) -> Figure:
    ticks = "D2" if high / low < 1e4 else 1  # 1, 2 and 5 in each decade, or just the decades
    span = [math.log10(low), math.log10(high)]
    return {
        "title": {"text": title},
        "type": "log",
        "range": span,
        "dtick": ticks,
        "minorloglabels": "complete",
    }


def _by_speed(timed: Sequence[Candidate]) -> Figure:
    return {
        "color": [candidate.speedup for candidate in timed],
        "colorscale": [[0, "var(--heat-low)"], [1, "var(--accent)"]],
        "colorbar": {"thickness": 8, "outlinewidth": 0, "ticksuffix": "x", "len": 0.8},
        "line": {"color": "var(--accent)", "width": 1},
    }


def _lay_out(candidates: Sequence[Candidate]) -> dict[int, tuple[int, float]]:
    """Generation and height. `candidates` has parents before children, so no step needs recursion."""
    known = {candidate.number for candidate in candidates}
    parents = {c.number: c.request.parent if c.request.parent in known else None for c in candidates}
    leaves: defaultdict[int | None, int] = defaultdict(int)
    for number, parent in reversed(parents.items()):
        leaves[number] = max(1, leaves[number])
        leaves[parent] += leaves[number]
    free_row: dict[int | None, int] = {None: 0}
    places: dict[int, tuple[int, float]] = {}
    for number, parent in parents.items():
        top = free_row[number] = free_row[parent]
        free_row[parent] += leaves[number]
        places[number] = (0 if parent is None else places[parent][0] + 1, top + leaves[number] / 2)
    return places


def _edges(children: Sequence[Candidate], places: dict[int, tuple[int, float]]) -> Figure:
    corners: list[tuple[float | None, float | None]] = []
    for child in children:
        if (parent := child.request.parent) is not None and parent in places:
            (x0, y0), (x1, y1) = places[parent], places[child.number]
            corners += [(x0, y0), (x0 + 0.5, y0), (x0 + 0.5, y1), (x1, y1), (None, None)]
    xs, ys = [x for x, _ in corners], [y for _, y in corners]
    return {"x": xs, "y": ys, "mode": "lines", "hoverinfo": "skip", "showlegend": False}
