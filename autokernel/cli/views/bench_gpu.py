"""The figures of the GPU benchmark."""

from autokernel.bench.gpu import GpuFigures
from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json, print_table


def show(figures: GpuFigures, as_json: bool) -> None:
    if as_json:
        return print_json(**figures.model_dump(mode="json"))
    console, hardware = make_console(), figures.hardware
    say(console, f"{hardware.name} ({hardware.details}), torch {hardware.torch_version}", "bold")
    say(console, f"A copy moves {figures.copy_bytes_per_s / 1e9:.0f} GB/s, reads and writes together.")
    print_table(
        console,
        ("Kernel", "Language", "MB>", "ms>", "Of a copy's rate>"),
        (
            (k.name, k.backend, f"{k.bytes / 1e6:.0f}", f"{k.time_ms:.4g}", f"{k.share_of_copy:.0%}")
            for k in figures.kernels
            if k.bytes is not None
        ),
    )
    print_table(
        console,
        ("Model", "max-autotune ms>", "Patched ms>", "Speedup>", "95% interval>", "Extra MB>"),
        (
            (
                *(m.name, f"{m.max_autotune_ms:.4g}", f"{m.optimized_ms:.4g}", f"{m.speedup:.2f}x"),
                *("{:.2f} to {:.2f}".format(*m.interval), f"{(m.extra_bytes or 0) / 1e6:.0f}"),
            )
            for m in figures.models
            if m.interval
        ),
    )
    failures = [(f"{k.name} in {k.backend}", k.failure) for k in figures.kernels if k.failure]
    for name, why in failures + [(m.name, m.outcome) for m in figures.models if m.speedup is None]:
        say(console, f"No figure for {name}: {why}")
    if figures.geometric_mean is not None:
        say(console, f"Geometric mean over max-autotune: {figures.geometric_mean:.2f}x", "bold")
    elif figures.models:
        say(console, "There is no geometric mean, since a model has no figure.", "bold")
