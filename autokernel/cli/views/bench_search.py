"""How the search policies compare."""

from autokernel.bench.search.contest import NEAR
from autokernel.bench.search.report import Report
from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json, print_table


def show(report: Report, as_json: bool) -> None:
    if as_json:
        return print_json(**report.model_dump(mode="json"))
    console, names = make_console(), [overall.policy for overall in report.policies]
    say(console, "Candidates to come within 3% of the best known kernel", "bold")
    say(console, f"Tables measured on {'; '.join(report.hardware)}. Means of {report.seeds} seeds.")
    say(console, f"A run that is not there after {report.candidates} counts as {report.candidates + 1}.")
    print_table(
        console,
        ("Region", "Kernels>", "Within 3%>", "Noise>", "Best vs eager>", *(f"{name}>" for name in names)),
        (
            (
                *(r.name, r.kernels, f"{r.near:.0f}", f"{r.noise:.1%}", f"{r.best_speedup:.3g}x"),
                *(f"{r.standings[name].candidates_to_near:.1f}" for name in names),
            )
            for r in report.regions
        ),
    )
    print_table(
        console,
        ("Policy", "Candidates>", "Of random's>", "Runs that got there>", "Final speed, of the best>"),
        (
            (
                o.policy + " (default)" * (o.policy == report.default),
                *(
                    f"{o.candidates_to_near:.1f}",
                    f"{o.of_random:.2f}",
                    f"{o.reached:.0%}",
                    f"{o.of_best:.1%}",
                ),
            )
            for o in report.policies
        ),
    )
    if noisy := sum(region.noise > 1 - NEAR for region in report.regions):
        say(console, f"In {noisy} of the tables the noise exceeds 3%, so their best kernel is uncertain.")
        say(console, "Measure those on a quieter machine, or with more --seconds.\n")
    say(console, "Candidates with memory", "bold")
    print_table(
        console,
        (
            "Model",
            "First run>",
            "Until its final speed>",
            "Second run, until that speed>",
            "Of the first run>",
        ),
        (
            (
                m.model,
                *(
                    f"{total / report.seeds:.1f}"
                    for total in (m.first_spent, m.first_needed, m.second_needed)
                ),
                f"{m.second_needed / m.first_spent:.2f}",
            )
            for m in report.memory
        ),
    )
    print_table(
        console,
        ("Replay on this machine", "Candidates>", "Seconds>"),
        ((r.policy, r.candidates, f"{r.seconds:.2f}") for r in report.replays),
    )
