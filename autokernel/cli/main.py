"""The command line's entry point."""

import gc
import os
import sys

import typer

from autokernel.cli.commands.bench_agents import agents
from autokernel.cli.commands.bench_dashboard import open_dashboard
from autokernel.cli.commands.bench_gpu import gpu
from autokernel.cli.commands.bench_kernelbench import kernelbench
from autokernel.cli.commands.bench_models import models
from autokernel.cli.commands.bench_mutants import mutants
from autokernel.cli.commands.bench_search import search
from autokernel.cli.commands.bench_slots import slots
from autokernel.cli.commands.bench_timer import timer
from autokernel.cli.commands.check import check
from autokernel.cli.commands.dashboard import dashboard, report
from autokernel.cli.commands.diagnose import diagnose
from autokernel.cli.commands.doctor import doctor
from autokernel.cli.commands.export import export
from autokernel.cli.commands.mcp import mcp
from autokernel.cli.commands.memory import memory
from autokernel.cli.commands.optimize import optimize, resume
from autokernel.cli.commands.profile import profile
from autokernel.cli.commands.sessions import sessions
from autokernel.cli.commands.status import status
from autokernel.cli.commands.task import next_task, submit
from autokernel.cli.commands.verify import verify

app = typer.Typer(
    help="Makes a PyTorch model's inference faster than torch.compile, as a patch that is checked and timed.",
    no_args_is_help=True,
    rich_markup_mode=None,  # Rich's help takes longer to import than all the rest
    pretty_exceptions_enable=False,
)
task = typer.Typer(
    help="Be the coder and judge of a run with --llm external.", no_args_is_help=True, rich_markup_mode=None
)
bench = typer.Typer(help="Measure autokernel itself.", no_args_is_help=True, rich_markup_mode=None)

for command in (optimize, resume, export, status, profile, check, verify, diagnose, doctor, mcp, memory):
    app.command()(command)
for view in (sessions, dashboard, report):
    app.command()(view)
for benchmark in (models, kernelbench, agents, gpu, mutants, timer, search, slots):
    bench.command()(benchmark)
bench.command("dashboard")(open_dashboard)
task.command("next")(next_task)
task.command()(submit)
app.add_typer(task, name="task")
app.add_typer(bench, name="bench")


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
