"""The diagnosis of each kernel in a profiler's report."""

from collections.abc import Sequence

from autokernel.agents.diagnosis.counters import Launch
from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json


def show(kernels: Sequence[tuple[Launch, float]], as_json: bool) -> None:
    if as_json:
        print_json(kernels=[_fields(launch, share) for launch, share in kernels])
        return
    console = make_console()
    for launch, share in kernels:
        say(console, f"{launch.name}: {share:.0%} of the kernels' time", "bold")
        for index, finding in enumerate(launch.findings()):
            say(console, f"  {'Also' if index else 'Bottleneck'}: {finding.text}\n    {finding.remedy}")
        if not launch.findings():
            say(console, "  The report lacks the counters for a diagnosis. Profile with `ncu --set full`.")
        for fact in launch.facts():
            say(console, f"  {fact}", "dim")


def _fields(launch: Launch, share: float) -> dict[str, object]:
    return {
        "name": launch.name,
        "share": share,
        "bound": launch.bound,
        "occupancy_limiter": launch.limiter,
        "stalls": launch.stalls,
        "findings": [
            {"tag": each.tag, "finding": each.text, "remedy": each.remedy} for each in launch.findings()
        ],
    }
