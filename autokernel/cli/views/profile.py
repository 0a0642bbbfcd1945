"""A model's hotspots."""

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json, print_table
from autokernel.core.profile import Profile

_SHOWN_SOURCE_LINES = 3
_LAUNCH_BOUND = 0.3  # of the wall time, idle


def show(report: Profile, as_json: bool) -> None:
    if as_json:
        return print_json(
            **report.model_dump(include={"hardware", "ceilings", "dtype", "eager_ms", "gpu", "notes"}),
            hotspots=[
                h.model_dump(exclude={"occurrences", "problem", "substitution"})
                | {"amdahl_speedup": h.amdahl_speedup}
                for h in report.hotspots
            ],
        )
    console, hardware, ceilings = make_console(), report.hardware, report.ceilings
    say(console, f"Eager: {report.eager_ms:.4g} ms in {report.dtype}", "bold")
    say(console, f"Hardware: {hardware.name} ({hardware.details})")
    say(
        console,
        f"Measured ceilings: {ceilings.flops_per_s / 1e9:.0f} GFLOP/s, "
        f"memory {ceilings.memory_bytes_per_s / 1e9:.0f} GB/s, "
        f"cache {ceilings.cache_bytes_per_s / 1e9:.0f} GB/s",
    )
    if ceilings.flops_by_dtype:
        rates = (f"{dtype} {rate / 1e12:.3g}" for dtype, rate in ceilings.flops_by_dtype.items())
        say(console, f"Matrix products, TFLOP/s: {', '.join(rates)}")
    if gpu := report.gpu:
        say(
            console,
            f"The GPU is busy for {gpu.busy_ms:.4g} ms and idle for {gpu.idle_share:.0%} of the call. "
            f"{gpu.launches} launches take the host {gpu.launch_ms:.3g} ms, "
            f"and wait {gpu.queue_ms:.3g} ms in all for their start.",
        )
        if gpu.idle_share > _LAUNCH_BOUND:
            say(console, "The model is launch-bound: fusion and CUDA graphs gain more than faster kernels.")
        say(console, "Eager ms is time on the device. Shares are of the wall time.")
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
