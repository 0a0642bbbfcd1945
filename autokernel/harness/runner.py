"""The worker's side of the harness. It runs a candidate and reports what it saw; it never sees an answer."""

import contextlib
import copy
import gc
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autokernel.backends import cpp, machine_code, triton
from autokernel.capture.model_file import ModelFile, import_file
from autokernel.core.evaluation import Evidence
from autokernel.core.measurement import Timing
from autokernel.harness import pairing
from autokernel.harness.compare import Leaves, leaves, same_bits
from autokernel.harness.memory import Guarded, GuardedAllocations, shares_memory, tensors_in
from autokernel.runtime import ProgramModule


@dataclass(frozen=True)
class Observation:
    outputs: Leaves
    overrun: str | None
    changed_inputs: list[int]
    changed_weights: list[str]
    returned_view: bool
    overwrote_earlier_result: bool


@dataclass(frozen=True)
class Failure:
    """The candidate raised."""

    message: str


class Runner:
    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        self._threads = torch.get_num_threads()
        self._watcher = cpp.Watcher()
        gc.freeze()  # so that a collection need not walk all of torch
        self._states: dict[bool, dict[str, Any]] = {}
        self._inputs: list[Guarded] = []
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []

    def attempt(self, method: str, *args: Any) -> Any:
        """Calls a method. Whatever the candidate raises, an OSError too, is its own failure."""
        try:
            return getattr(self, method)(*args)
        except (Exception, SystemExit) as error:
            return Failure(self._explain(error))

    def set_problem(self, path: Path, states: dict[bool, dict[str, Any]]) -> None:
        self._file, self._states = ModelFile(path), states

    def load(self, path: Path, on_gpu: bool) -> None:
        self._path = path
        self._device = torch.device("cuda" if on_gpu else "cpu")
        torch.set_num_threads(self._threads)
        sys.path.insert(0, str(path.parent))
        self._module = import_file(path)
        if not hasattr(self._module, "ModelNew"):
            raise NameError("the file does not define ModelNew")
        if "triton" in sys.modules and not on_gpu:
            triton.do_without_gpu()
        self._model = self._module.ModelNew(*self._file.init_inputs()).to(self._device)
        self._model.eval()
        self.use_weights(False)

    def unload(self) -> None:
        del sys.modules[self._module.__name__], self._module, self._model
        sys.path.remove(str(self._path.parent))
        self._inputs, self._earlier = [], []
        gc.collect()

    def use_weights(self, new_weights: bool) -> None:
        self._state = self._states[new_weights]
        self._model.load_state_dict(self._state)

    def run(self, inputs: list[Any], same_addresses: bool = False) -> Observation:
        originals = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        if not (
            same_addresses and list(map(_form, originals)) == [_form(each.tensor) for each in self._inputs]
        ):
            self._inputs = [Guarded(tensor, self._device) for tensor in originals]
        for guarded, tensor in zip(self._inputs, originals, strict=True):
            guarded.fill(tensor)
        given = [guarded.tensor for guarded in self._inputs]
        remaining = iter(given)
        arguments = tree_map_only(torch.Tensor, lambda _: next(remaining), inputs)
        with GuardedAllocations() as mode:
            outputs = leaves(self._model(*arguments))

        weights = self._model.state_dict()
        results = tensors_in(outputs)
        sent = {name: _sendable(value) for name, value in outputs.items()}
        observation = Observation(
            outputs=sent,
            overrun=next(filter(None, (each.overrun() for each in (*mode.allocations, *self._inputs))), None),
            changed_inputs=[i for i, tensor in enumerate(given) if not same_bits(tensor.cpu(), originals[i])],
            changed_weights=[
                name
                for name, weight in self._state.items()
                if isinstance(weight, torch.Tensor)
                and not same_bits(weights[name].cpu().to(weight.dtype), weight)
            ],
            returned_view=shares_memory(results, [*given, *tensors_in(weights)]),
            overwrote_earlier_result=not all(same_bits(live.cpu(), then) for live, then in self._earlier),
        )
        self._earlier = [(outputs[name], sent[name]) for name in sent if isinstance(sent[name], torch.Tensor)]
        return observation

    def inspect(self, inputs: list[Any]) -> Evidence | None:
        """What one call launches, or None if that is no kernel of the candidate's own."""
        libraries: list[Path] = []
        triton_launches: list[None] = []
        inputs = self._on_device(inputs)
        with self._watcher.watch(libraries.append), contextlib.ExitStack() as stack:
            if "triton" in sys.modules:
                stack.enter_context(triton.watch(lambda: triton_launches.append(None)))
            self._model(*inputs)
        if not libraries and not triton_launches:
            return None
        executables = [
            module.executable for module in self._model.modules() if isinstance(module, ProgramModule)
        ]
        return Evidence(
            backend="triton" if triton_launches else "cpp",
            launches=len(libraries) + len(triton_launches),
            prepared_bytes=sum(executable.prepared_bytes for executable in executables),
            **machine_code.inspect(set(libraries))._asdict(),
        )

    def compile_for(self, target: str, inputs: list[Any]) -> None:
        with triton.compile_only(target):
            self._model(*inputs)

    def time(self, inputs: list[Any], is_region: bool, working_set_bytes: int) -> tuple[Timing, Leaves]:
        """The race, and what the timed candidate gives afterwards."""
        self._inputs, self._earlier = [], []
        self.use_weights(False)
        inputs, copies = self._on_device(inputs), 1
        candidate: Callable[..., Any] = self._model
        if is_region:
            copies = pairing.copies_needed(sum(w.nbytes for w in tensors_in(self._state)), working_set_bytes)
            results = len(leaves(self._model(*inputs)))
            candidate = pairing.joined(
                self._module.ModelNew, self._model.state_dict(), copies, len(inputs), results
            )
        references = [self._file.build().to(self._device) for _ in range(copies)]
        for model in references:
            model.load_state_dict(self._state)
        torch.set_num_threads(self._threads)
        timing = pairing.race(
            pairing.in_turn(references), candidate, inputs, copies, self._device.type == "cuda"
        )
        if torch.get_num_threads() != self._threads:
            raise RuntimeError("it changes the number of threads, which would slow the rest of the model")
        outputs = leaves(candidate(*inputs))
        return timing, {name: _sendable(value) for name, value in outputs.items()}

    def _on_device(self, inputs: list[Any]) -> list[Any]:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), copy.deepcopy(inputs))

    def _explain(self, error: BaseException) -> str:
        causes = [error]
        while causes[-1].__cause__ and len(causes) < 5:
            causes.append(causes[-1].__cause__)
        frames = [frame for cause in causes for frame in traceback.extract_tb(cause.__traceback__)]
        own = [frame for frame in frames if frame.filename == str(self._path)]
        place = f" at line {own[-1].lineno} (`{own[-1].line}`)" if own else ""
        details = "".join(traceback.format_exception_only(error)).strip()
        if compiler_output := getattr(error, "stderr", None):
            details += f"\n{os.fsdecode(compiler_output)}"
        return f"raised{place}: {details[:4500]}"


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()


def _sendable(value: Any) -> Any:
    """A copy that needs no class of the candidate's to be read."""
    if type(value) is torch.Tensor:
        return value.detach().to("cpu", copy=True)
    return f"{type(value).__name__}, a subclass of Tensor" if isinstance(value, torch.Tensor) else value
