"""What the search holds at each hotspot: its elites, the best one's lineage, and trees of intentions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autokernel.cli.console import say
from autokernel.cli.views.printing import print_table
from autokernel.pipeline.status import CODERS, CandidateStatus, HotspotStatus, TreeStatus, tell_origin

if TYPE_CHECKING:
    from rich.console import Console

_HOTSPOTS, _ROWS = 3, 10  # shown unless all is asked for


def print_archives(console: "Console", hotspots: Sequence[HotspotStatus], *, everything: bool) -> None:
    searched = [hotspot for hotspot in hotspots if hotspot.archive or hotspot.trees]
    shown = searched if everything else sorted(searched, key=lambda h: -h.candidates)[:_HOTSPOTS]
    cut = len(shown) < len(searched)
    for hotspot in shown:
        lists = [hotspot.archive, hotspot.lineage, *(tree.nodes for tree in hotspot.trees)]
        longest = max(map(len, lists))
        rows = longest if everything else _ROWS
        cut |= longest > rows
        _print_hotspot(console, hotspot, rows)
    if cut:
        say(console, "There is more: add --all.\n", "dim")


def _print_hotspot(console: "Console", hotspot: HotspotStatus, rows: int) -> None:
    title = f"{hotspot.name} ({hotspot.id})"
    if hotspot.archive:
        say(console, f"Archive of {title}", "bold")
        print_table(
            console,
            ("Elite>", "Vs eager>", "From", "Cell"),
            ((e.number, _speed(e), _origin(e), e.cell or "-") for e in hotspot.archive[:rows]),
        )
        say(console, f"Lineage of {hotspot.archive[0].number}", "bold")
        print_table(
            console,
            ("Candidate>", "Vs eager>", "From", "Change"),
            ((c.number, _speed(c), _origin(c), c.change or "-") for c in hotspot.lineage[-rows:]),
        )
    for tree in hotspot.trees:
        say(console, f"Tree of {title}, {CODERS[tree.coder]} coder, {tree.backend}", "bold")
        _print_tree(console, tree, rows)


def _print_tree(console: "Console", tree: TreeStatus, rows: int) -> None:
    # A node has no more visits than the one above it, so what is kept still hangs together.
    kept = {node.id for node in sorted(tree.nodes, key=lambda node: -node.visits)[:rows]}
    depths: dict[str | None, int] = {None: -1}
    lines = []
    for node in (node for node in tree.nodes if node.id in kept):
        depths[node.id] = depths[node.under] + 1
        text = "· " * depths[node.id] + " ".join(node.intention.split())[:90] + " (pruned)" * node.pruned
        predicted = (f"{node.gain:+.0%}", f"{node.difficulty:.2f}", f"{node.confidence:.2f}")
        found = (node.candidate or "-", f"{node.speedup:.3g}x" if node.speedup else "-")
        lines.append((text, *(predicted if node.under else ("",) * 3), node.visits, *found))
    headers = ("Intention", "Predicted>", "Difficulty>", "Confidence>", "Visits>", "Best>", "Vs eager>")
    print_table(console, headers, lines)


def _speed(candidate: CandidateStatus) -> str:
    if candidate.speedup is not None:
        return f"{candidate.speedup:.3g}x"
    return "untimed" if candidate.verdict == "correct" else candidate.verdict


def _origin(candidate: CandidateStatus) -> str:
    return tell_origin(candidate.task, candidate.coder)
