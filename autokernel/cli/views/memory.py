"""What is kept across sessions."""

from collections.abc import Sequence
from pathlib import Path

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json, print_table
from autokernel.store.memory import Memory


def show(path: Path, memories: Sequence[Memory], as_json: bool) -> None:
    winners = [(memory, winner) for memory in memories if (winner := memory.recollection.winner)]
    if as_json:
        told = {"region", "name", "shapes", "hardware", "backend", "model", "saved"}
        regions = [
            memory.model_dump(mode="json", include=told)
            | {"speedup": winner.speedup, "lessons": memory.recollection.lessons}
            for memory, winner in winners
        ]
        return print_json(library=str(path), regions=regions)
    console = make_console()
    say(
        console,
        f"The library {path} " + (f"holds {len(winners)} winners." if winners else "is empty."),
        "bold",
    )
    print_table(
        console,
        ("Region", "Model", "Hardware", "Back end", "Vs eager>", "Lessons>", "Saved"),
        (
            (
                *(memory.name, memory.model, memory.hardware, memory.backend),
                *(f"{winner.speedup:.3g}x", len(memory.recollection.lessons), memory.saved.date()),
            )
            for memory, winner in winners
        ),
    )
    if winners:
        say(console, "To forget them: autokernel memory --clear")
