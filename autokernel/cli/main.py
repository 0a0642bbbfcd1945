"""The commands. Each imports the pipeline only when it runs, so that --help and status answer at once."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.exits import REJECTED, guarded

app = typer.Typer(
    help="Makes a PyTorch model's inference faster than torch.compile, as a patch that is checked and timed.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's help takes longer to import than all the rest
    pretty_exceptions_enable=False,
)

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL.py", help="Defines Model and get_inputs().")]
SessionPath = Annotated[Path | None, typer.Argument(metavar="[DIR]", help="A session. Default: the latest.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Minutes = Annotated[float | None, typer.Option(metavar="M", help="Minutes of search.")]
Dollars = Annotated[float | None, typer.Option(metavar="D", help="Dollars for LLM calls.")]
Candidates = Annotated[int | None, typer.Option(metavar="N", help="Candidates to try.")]


@app.command()
@guarded()
def optimize(
    model: ModelPath,
    session: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the session here.")] = None,
    llm: Annotated[
        str, typer.Option(metavar="none|PROVIDER/MODEL", help="Coder and judge. none: the built-in pair.")
    ] = "none",
    api_base: Annotated[str | None, typer.Option(metavar="URL", help="The LLM server's address.")] = None,
    price: Annotated[
        str | None, typer.Option(metavar="IN,OUT", help="The LLM's dollars per million tokens.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="Only cpu in this release.")] = "cpu",
    backend: Annotated[str, typer.Option(metavar="auto|cpp|triton", help="The kernels' language.")] = "auto",
    target: Annotated[str | None, typer.Option(metavar="sm_90", help="The GPU that Triton is for.")] = None,
    search: Annotated[str, typer.Option(metavar="map-elites|refine", help="The policy.")] = "map-elites",
    minutes: Minutes = None,
    dollars: Dollars = None,
    candidates: Candidates = None,
    seed: Annotated[int, typer.Option(metavar="S", help="Seeds the search's choices.")] = 0,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Not in this release.")] = None,
    as_json: Json = False,
) -> None:
    """Search for faster kernels, then race the result against torch.compile.

    The default budget is 5 minutes, and 5 dollars with --llm. With only --candidates there is no time limit.
    """
    from autokernel.cli import flags, render
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.core.events import Budget, Settings

    flags.require_local_cpu(device, ray)
    settings = Settings(
        model_path=model.resolve(),
        backend=flags.parse_backend(backend),
        target=target,
        llm=flags.parse_llm(llm, api_base, price),
        api_base=api_base,
        price=flags.parse_price(price),
        search=flags.parse_search(search),
        seed=seed,
    )
    from autokernel.pipeline.optimize import optimize

    budget = Budget(minutes=minutes, dollars=dollars, candidates=candidates)
    render.status(optimize(settings, budget, session, ConsoleProgress()), as_json)


@app.command()
@guarded()
def resume(
    session: SessionPath = None,
    minutes: Minutes = None,
    dollars: Dollars = None,
    candidates: Candidates = None,
    as_json: Json = False,
) -> None:
    """Go on with a session. Budgets given here are added."""
    from autokernel.cli import render
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.core.events import Budget
    from autokernel.pipeline.optimize import resume

    budget = Budget(minutes=minutes, dollars=dollars, candidates=candidates)
    render.status(resume(session, budget, ConsoleProgress()), as_json)


@app.command()
@guarded()
def export(
    session: SessionPath = None,
    patch: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a patch for git apply.")] = None,
    into: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write only the kernel folder.")] = None,
    as_json: Json = False,
) -> None:
    """Write out a session's result, if it won its race."""
    from autokernel.cli import render
    from autokernel.pipeline.export import export

    exported = export(session, patch=patch, into=into)
    render.export(exported, as_json)
    if exported.written is None:
        raise typer.Exit(REJECTED)


@app.command()
@guarded()
def status(session: SessionPath = None, as_json: Json = False) -> None:
    """Show what a session has spent and found. Works during a run."""
    from autokernel.cli import render
    from autokernel.pipeline.status import status

    render.status(status(session), as_json)


@app.command()
@guarded()
def profile(model: ModelPath, as_json: Json = False) -> None:
    """Show where a model spends its time, and what each hotspot could gain."""
    from autokernel.cli import render
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.pipeline.profile import profile

    render.profile(profile(model, ConsoleProgress()), as_json)


@app.command()
@guarded()
def check(
    reference: Annotated[
        Path, typer.Argument(metavar="REFERENCE.py", help="Defines Model and get_inputs().")
    ],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE.py", help="Defines ModelNew.")],
    as_json: Json = False,
) -> None:
    """Put a kernel through the five stages, and time it if it passes."""
    from autokernel.cli import render
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.pipeline.check import check

    evaluation = check(reference, candidate, ConsoleProgress())
    render.check(evaluation, as_json)
    if not evaluation.accepted:
        raise typer.Exit(REJECTED)


@app.command()
@guarded()
def verify(
    model: Annotated[Path, typer.Argument(metavar="PATCHED_MODEL.py", help="A model file after git apply.")],
    as_json: Json = False,
) -> None:
    """Check a patched model against the original, and race it again."""
    from autokernel.cli import render
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.pipeline.verify import verify

    verdict = verify(model, ConsoleProgress())
    render.verify(verdict, as_json)
    if not verdict.accepted:
        raise typer.Exit(REJECTED)


def main() -> None:
    # Start-up is mostly imports. Collecting among them, and again at exit, would add a third to `status`,
    # and pydantic would read every installed package's metadata in search of plugins.
    gc.set_threshold(200_000)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        app(prog_name="autokernel")
    finally:
        if "torch" not in sys.modules:  # its extensions complain of objects that are never freed
            gc.freeze()
