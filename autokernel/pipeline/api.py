"""`autokernel.optimize` and `autokernel.check`."""

import copy
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation
from autokernel.core.progress import Progress
from autokernel.core.race import RaceResult
from autokernel.core.record import digest
from autokernel.harness.twins import without_patch
from autokernel.pipeline import live
from autokernel.pipeline.check import check as check_files
from autokernel.pipeline.command import command_line
from autokernel.pipeline.export import export
from autokernel.pipeline.outcome import left_to_pytorch
from autokernel.pipeline.session import read_session
from autokernel.sandbox.level import containment
from autokernel.store.folder import SessionFolder

_Module = TypeVar("_Module", bound=torch.nn.Module)
_Code = str | os.PathLike[str] | Callable[..., Any]
_ERROR = "Error: "


@dataclass(frozen=True)
class Result:
    outcome: str  # in one sentence
    session: Path
    left_to_pytorch: tuple[str, ...]  # each with its reason
    race: RaceResult | None = field(repr=False)  # won or lost
    kernels: ModuleType | None = field(default=None, repr=False)  # the patch folder, if it is in use

    @property
    def won(self) -> bool:
        return self.kernels is not None

    @property
    def speedup(self) -> float | None:
        """Over the best baseline. None unless it won."""
        return self.race.speedup if self.won and self.race else None


def optimize(
    model: _Module,
    example_inputs: Any,
    *,
    minutes: float | None = None,
    candidates: int | None = None,
    dollars: float | None = None,
    llm: str | None = None,
    session: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **flags: str | float | bool | os.PathLike[str] | None,
) -> tuple[_Module, Result]:
    """A faster module on the same weights, or `model` itself if nothing wins. `model` is never changed.

    `example_inputs` is a tuple of positional arguments, a dict of keyword arguments, or the one argument.
    `flags` are further flags of `autokernel optimize`, such as `search="mcts"` or `memory=False`.
    """
    if not isinstance(model, torch.nn.Module):
        raise SetupError(f"optimize() needs a torch.nn.Module, not a {type(model).__name__}.")
    if hasattr(model, "_orig_mod") or isinstance(model, torch.jit.ScriptModule):
        raise SetupError("optimize() needs the model as it was before torch.compile or torch.jit.")
    if strays := sorted(flags.keys() & {"device", "dtype"}):
        raise SetupError(f"optimize() takes no {strays[0]}. Move and cast the model and its inputs first.")
    original, inputs = without_patch(model), live.as_inputs(example_inputs)
    folder = SessionFolder.make(Path(session) if session else None, Path(type(model).__name__))
    if folder.log_path.exists():
        raise SetupError(f"{folder.path} already holds a session. Give another folder.")
    home = folder.path / "session.model"
    home.mkdir(exist_ok=True)
    try:
        file = live.save(original, inputs, home / "autokernel_model.py")
        budgets = {"minutes": minutes, "candidates": candidates, "dollars": dollars}
        flags |= {**budgets, "llm": llm, "session": folder.path, "device": _device(model, inputs)}
        _run(command_line("optimize", str(file), **flags), quiet)
    finally:
        if not folder.log_path.exists():  # there is nothing to resume
            shutil.rmtree(home)
            folder.discard()
    exported = export(folder.path, patch=None, into=home / "kernels")
    with read_session(folder.path) as finished:
        result = Result(exported.outcome, folder.path, left_to_pytorch(finished), exported.race)
    if exported.written:
        result = _tried_here(result, _import_folder(exported.written), original, inputs)
    if not quiet:
        print(result.outcome + ("" if result.won else " The model is unchanged."), file=sys.stderr)
    return (result.kernels.apply(_on_same_weights(original)) if result.kernels else model), result


def check(
    reference: _Code,
    candidate: _Code,
    example_inputs: Any = None,
    *,
    device: str | None = None,
    target: str | None = None,
    backward: bool = False,
    seed: int = 0,
) -> Evaluation:
    """Puts a kernel through the five stages, and raises AssertionError if they reject it.

    Each of `reference` and `candidate` is a file, as for `autokernel check`, or a module or a function.
    A reference that is no file needs `example_inputs`.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    if callable(reference) == (example_inputs is None):
        raise SetupError("check() needs example_inputs if, and only if, the reference is not a file.")
    if warning := containment().warning:
        warnings.warn(warning, stacklevel=2)
    inputs = live.as_inputs(example_inputs) if callable(reference) else []
    with tempfile.TemporaryDirectory(prefix="autokernel-") as folder:
        files = [
            live.save(code, inputs, Path(folder, f"autokernel_{name}.py"), name)
            if callable(code)
            else Path(code)
            for name, code in (("Model", reference), ("ModelNew", candidate))
        ]
        evaluation = check_files(
            files[0], files[1], Progress(), device=device, target=target, backward=backward, seed=seed
        )
    if evaluation.rejected:
        raise AssertionError(f"Rejected at the {evaluation.stage} stage: {evaluation.reason}")
    return evaluation


def _device(model: torch.nn.Module, inputs: live.Inputs) -> str:
    held = *model.parameters(), *model.buffers(), *tree_leaves(inputs)
    return str(next((x.device for x in held if isinstance(x, torch.Tensor) and not x.is_cpu), "cpu"))


def _run(command: Sequence[str], quiet: bool) -> None:
    """In a process of its own, so that the caller's seeds, modes and threads neither matter nor change."""
    lines = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        process_group=0,  # or Ctrl-C would reach it twice
    ) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                lines.append(line)
                if not quiet:
                    print(line, end="", file=sys.stderr)  # a notebook shows only what Python prints
        except BaseException:
            process.send_signal(signal.SIGTERM)
            print(process.communicate()[1], end="", file=sys.stderr)  # it says how to resume
            raise
    if process.returncode:
        start = max((number for number, line in enumerate(lines) if line.startswith(_ERROR)), default=-20)
        raise SetupError("".join(lines[start:]).removeprefix(_ERROR).strip())


def _import_folder(folder: Path) -> ModuleType:
    name = f"autokernel_kernels_{digest(os.urandom(16))}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _tried_here(result: Result, kernels: ModuleType, model: torch.nn.Module, inputs: live.Inputs) -> Result:
    """The race ran on a copy elsewhere. Its speedup holds here only if the same graphs run here."""
    trial = kernels.apply(_on_same_weights(model, shares_buffers=False))  # a call may write to buffers
    copies = {id(x): x.detach() for x in tree_leaves(inputs) if torch.is_tensor(x) and x.requires_grad}
    inputs = copy.deepcopy(inputs, {key: tensor.clone() for key, tensor in copies.items()})
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.no_grad(), torch.random.fork_rng(devices=gpus), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trial.forward(**inputs) if isinstance(inputs, dict) else trial.forward(*inputs)
    stats = kernels.stats()
    if stats["hits"] and not stats["misses"]:
        return replace(result, kernels=kernels)
    why = "; ".join(str(each.message) for each in said if kernels.__name__ in str(each.message))
    why = why or "AUTOKERNEL_DISABLE is set"
    return replace(result, outcome=f"The kernels won their race, but do not run in this process: {why}.")


def _on_same_weights(model: _Module, shares_buffers: bool = True) -> _Module:
    shared = [*model.parameters(), *(model.buffers() if shares_buffers else ())]
    # Such as weight_norm's computed weight, which deepcopy refuses.
    attributes = (value for module in model.modules() for value in vars(module).values())
    shared += [value for value in attributes if torch.is_tensor(value) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared}).eval()
