"""The commands that search."""

from pathlib import Path
from typing import Annotated, Any

import typer

from autokernel.cli.arguments import (
    Candidates,
    Checkpoint,
    Dollars,
    Init,
    Inputs,
    Json,
    Minutes,
    Model,
    RayAddress,
    SessionPath,
)
from autokernel.cli.exits import guarded


def _setting(name: str, metavar: str | None, text: str, **limits: Any) -> Any:
    """A flag that the environment or autokernel.toml may give too."""
    return typer.Option(metavar=metavar, help=text, envvar=f"AUTOKERNEL_{name}", show_envvar=False, **limits)


@guarded()
def _load_settings(context: typer.Context, path: Path | None) -> None:
    from autokernel.cli.settings_file import load_defaults

    load_defaults(context, path)


@guarded()
def optimize(
    context: typer.Context,
    model: Model,
    inputs: Inputs = None,
    init: Init = None,
    checkpoint: Checkpoint = None,
    session: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the session here.")] = None,
    llm: Annotated[
        str, _setting("LLM", "none|external|PROVIDER/MODEL", "Coder and judge. none: the built-in pair.")
    ] = "none",
    judge_llm: Annotated[
        str | None, _setting("JUDGE_LLM", "PROVIDER/MODEL", "Another model as judge.")
    ] = None,
    api_base: Annotated[str | None, _setting("API_BASE", "URL", "The LLM server's address.")] = None,
    price: Annotated[str | None, _setting("PRICE", "IN,OUT", "The LLM's dollars per million tokens.")] = None,
    judge_price: Annotated[str | None, _setting("JUDGE_PRICE", "IN,OUT", "The same for --judge-llm.")] = None,
    effort: Annotated[
        str | None, _setting("EFFORT", "low|medium|high", "The LLM's reasoning effort.")
    ] = None,
    parallel: Annotated[
        int | None,
        _setting("PARALLEL", "N", "LLM candidates under way at once. Default: up to 4.", min=1, max=256),
    ] = None,
    screen: Annotated[
        bool, _setting("SCREEN", None, "The judge reads each LLM candidate before it runs.")
    ] = False,
    playbooks: Annotated[list[Path] | None, _setting("PLAYBOOKS", "FOLDER", "Playbooks of your own.")] = None,
    device: Annotated[str, _setting("DEVICE", "auto|cpu|cuda", "Where the model runs.")] = "auto",
    dtype: Annotated[
        str | None, _setting("DTYPE", "fp32|fp16|bf16", "Cast the model and its inputs.")
    ] = None,
    dynamic: Annotated[
        bool, _setting("DYNAMIC", None, "Batch and length vary in use. DYNAMIC_DIMS says it exactly.")
    ] = False,
    backend: Annotated[str, _setting("BACKEND", "auto|triton|cuda|cpp", "The kernels' language.")] = "auto",
    target: Annotated[str | None, _setting("TARGET", "sm_90", "The GPU to compile for, without one.")] = None,
    region: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Make this function the only problem.")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option(metavar="KERNEL.py", help="Improve this kernel for Model, or for --region.")
    ] = None,
    search: Annotated[str, _setting("SEARCH", "refine|map-elites|mcts|bandit", "The policy.")] = "bandit",
    memory: Annotated[
        bool, _setting("MEMORY", None, "Start from earlier sessions' winners, and keep these.")
    ] = True,
    minutes: Annotated[float | None, _setting("MINUTES", "M", "Minutes of search.")] = None,
    dollars: Annotated[float | None, _setting("DOLLARS", "D", "A ceiling on what LLM calls cost.")] = None,
    candidates: Annotated[int | None, _setting("CANDIDATES", "N", "Candidates to try.")] = None,
    seed: Annotated[int, _setting("SEED", "S", "Seeds the search's choices.")] = 0,
    ray: RayAddress = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Read this, not autokernel.toml.", is_eager=True, callback=_load_settings
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Search for faster kernels, then race the result against torch.compile.

    The default budget is 5 minutes, and 5 dollars with --llm. With only --candidates there is no time limit.
    Most flags can also be set in autokernel.toml, or in the environment as AUTOKERNEL_LLM and so on.
    """
    from autokernel.cli import flags
    from autokernel.cli.progress import ConsoleProgress
    from autokernel.cli.views.status import show
    from autokernel.core.events import Budget
    from autokernel.core.settings import Settings
    from autokernel.pipeline.named_model import model_file

    progress = ConsoleProgress()
    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    (backends, plugin), coder = flags.parse_backends(backend, device), flags.parse_llm(llm, typed)
    settings = Settings(
        plugin=plugin,
        target=target,
        device=device,
        dtype=dtype,
        dynamic=dynamic,
        llm=coder,
        judge_llm=judge_llm,
        api_base=api_base if coder else None,
        price=flags.parse_price(price),
        judge_price=flags.parse_price(judge_price, "--judge-price"),
        effort=effort,
        parallel=flags.choose_parallel(parallel, coder, candidates),
        screen=screen,
        playbooks=tuple(folder.resolve() for folder in playbooks or ()),
        region=flags.parse_region(region, start_from, dtype, dynamic),
        start_from=flags.read_kernel(start_from),
        search=flags.parse_search(search),
        memory=memory and plugin is None,  # the library knows only the built-in generator's choices
        seed=seed,
        model_path=model_file(model, inputs or (), init, checkpoint, progress),  # last: it may write a file
    )
    from autokernel.executor.opening import open_executor
    from autokernel.pipeline.optimize import optimize

    budget = Budget(minutes=minutes, dollars=dollars, candidates=candidates)
    with open_executor(ray, progress) as executor:
        show(optimize(settings, backends, budget, session, executor, progress), as_json)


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
