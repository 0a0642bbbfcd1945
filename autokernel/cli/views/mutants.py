"""The mutation benchmark's scores."""

from typing import Any

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json, print_table


def show(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(**summary)
    console = make_console()
    rows = (
        [name, group["count"], *(_share(group[key], group["count"]) for key in list(group)[1:])]
        for name, group in summary["groups"].items()
    )
    headers = [
        f"{summary['mutants']} mutants",
        "Kernels>",
        "The harness rejects>",
        "KernelBench's rule rejects>",
    ]
    print_table(console, headers, rows)
    for key, title in (
        ("survivors", "Accepted, though they change behaviour"),
        ("other_rejections", "Rejected, though the oracle saw no wrong output"),
    ):
        say(console, f"{title}: {len(summary[key])}")
        for each in summary[key]:
            say(
                console, f"  {each['subject']}, {each['kind']}\n    - {each['before']}\n    + {each['after']}"
            )
            say(console, f"    {each['reason']}")
    if times := summary["turnaround_s"]:
        each = ", ".join(f"{name} {seconds:.1f}" for name, seconds in times.items())
        median = summary["median_turnaround_s"]
        say(console, f"A C++ candidate is built, checked and timed in {median:.1f} s (median of {each}).")


def _share(part: int, whole: int) -> str:
    return f"{part} ({part / whole:.1%})" if whole else "0"
