"""The commands that search."""

from pathlib import Path
from typing import Annotated

import typer

from autokernel.cli.arguments import Candidates, Dollars, Json, Minutes, ModelPath, RayAddress, SessionPath
from autokernel.cli.exits import guarded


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
    ray: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Search for faster kernels, then race the result against torch.compile.

    The default budget is 5 minutes, and 5 dollars with --llm. With only --candidates there is no time limit.
    """
    from autokernel.cli import flags
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.status import show
    from autokernel.core.events import Budget
    from autokernel.core.settings import Settings

    flags.require_cpu(device)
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
    from autokernel.executor.opening import open_executor
    from autokernel.pipeline.optimize import optimize

    budget = Budget(minutes=minutes, dollars=dollars, candidates=candidates)
    progress = ConsoleProgress()
    with open_executor(ray, progress) as executor:
        show(optimize(settings, budget, session, executor, progress), as_json)


@guarded()
def resume(
    session: SessionPath = None,
    minutes: Minutes = None,
    dollars: Dollars = None,
    candidates: Candidates = None,
    ray: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Go on with a session. Budgets given here are added."""
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.status import show
    from autokernel.core.events import Budget
    from autokernel.executor.opening import open_executor
    from autokernel.pipeline.optimize import resume

    budget = Budget(minutes=minutes, dollars=dollars, candidates=candidates)
    progress = ConsoleProgress()
    with open_executor(ray, progress) as executor:
        show(resume(session, budget, executor, progress), as_json)
