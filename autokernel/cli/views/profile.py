"""A model's hotspots."""

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json, print_table
from autokernel.core.profile import Profile

_SHOWN_SOURCE_LINES = 3


def show(report: Profile, as_json: bool) -> None:
    if as_json:
        return print_json(
            **report.model_dump(include={"hardware", "ceilings", "dtype", "eager_ms", "notes"}),
            hotspots=[
                h.model_dump(exclude={"occurrences", "problem"}) | {"amdahl_speedup": h.amdahl_speedup}
                for h in report.hotspots
            ],
        )
    console, hardware, ceilings = make_console(), report.hardware, report.ceilings
    say(console, f"Eager: {report.eager_ms:.4g} ms in {report.dtype}", "bold")
    say(console, f"Hardware: {hardware.name} ({hardware.vector_isa}, {hardware.threads} threads)")
    say(
        console,
        f"Measured ceilings: {ceilings.flops_per_s / 1e9:.0f} GFLOP/s, "
        f"memory {ceilings.memory_bytes_per_s / 1e9:.0f} GB/s, "
        f"cache {ceilings.cache_bytes_per_s / 1e9:.0f} GB/s",
    )
    print_table(
        console,
        ("#>", "Hotspot", "Grain", "Share>", "Calls>", "Eager ms>", "Floor ms>", "Bound", "Amdahl>"),
        (
            (
                *(rank, h.name, h.grain, f"{h.share:.1%}", h.calls),
                *(f"{h.eager_ms:.3g}", f"{h.floor_ms:.3g}", h.bound, f"{h.amdahl_speedup:.2f}x"),
            )
            for rank, h in enumerate(report.hotspots, start=1)
        ),
    )
    say(console, "Amdahl: the whole model's speedup over eager if that hotspot alone ran at its floor.")
    say(console, "A coarse hotspot is made of fine ones, so their shares overlap.\n")
    for rank, hotspot in enumerate(report.hotspots, start=1):
        say(console, f"{rank}. {hotspot.name}: {', '.join(hotspot.shapes)}")
        for line in hotspot.source_lines[:_SHOWN_SOURCE_LINES]:
            say(console, f"     {line}", "dim")
    for note in report.notes:
        say(console, f"Note: {note}")
