"""The worker's side of the harness. It runs one candidate and reports what it saw."""

import contextlib
import copy
import functools
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autokernel.backends import cpp, cuda, triton
from autokernel.capture.model_file import ModelFile, import_file
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evidence
from autokernel.harness import conduct, launches, pairing
from autokernel.harness.calls import call, effects_on_inputs, operands
from autokernel.harness.compare import Leaves, form_of, leaves, same_bits
from autokernel.harness.interpreted import Interpreter, TooSlowError
from autokernel.harness.memory import (
    Guarded,
    GuardedAllocations,
    moved,
    poison_scratch,
    shares_memory,
    tensors_in,
)
from autokernel.harness.protocol import Compiled, Failure, Job, Manner, NeedsGpu, Observation, TooSlow
from autokernel.harness.stand_in import pretend_to_be_a_gpu
from autokernel.harness.work import Ledger, Provenance


class Runner:
    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        self._watcher, self._provenance = cpp.Watcher(), Provenance()
        self._interpreter: Interpreter | None = None
        self._inputs: list[Guarded] = []
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._race: pairing.Race | None = None

    def attempt(self, method: str, *args: Any) -> Any:
        """Calls a method. Whatever the candidate raises, an OSError too, is its own failure."""
        try:
            return getattr(self, method)(*args)
        except TooSlowError as error:
            return TooSlow(error.seconds)
        except launches.NeedsGpuError:
            return NeedsGpu()
        except BaseException as error:
            return Failure(_explain(error, self._path))

    def set_problem(self, job: Job, candidate: Path) -> None:
        self._job, self._path, self._device = job, candidate, torch.device(job.device)
        if self._device.index is not None:
            torch.cuda.set_device(self._device)
        self._file = ModelFile(job.reference)
        reference = self._file.build().to(self._device)
        reference.load_state_dict(job.states[False])
        copies = functools.partial(copy.deepcopy, reference)
        self._course = pairing.Course(
            copies, self._device, job.is_region, job.working_set_bytes, self._file.init_inputs
        )
        if self._device.type == "cpu" and importlib.util.find_spec("triton"):
            triton.do_without_gpu()
            self._interpreter = Interpreter() if os.environ["TRITON_INTERPRET"] == "1" else None
        if job.as_if_on_gpu:
            pretend_to_be_a_gpu(candidate.parent)
        self._surroundings = conduct.Surroundings()

    def load(self) -> None:
        sys.path.insert(0, str(self._path.parent))
        module = import_file(self._path)
        if not hasattr(module, "ModelNew"):
            raise NameError("the file does not define ModelNew")
        self._model = module.ModelNew(*self._file.init_inputs()).to(self._device)
        self._model.eval()
        self.use_weights(False)

    def use_weights(self, new_weights: bool) -> None:
        """Outside a region, it may have tables of its own, and do without those that are never re-drawn."""
        states = self._job.states
        keys = self._model.load_state_dict(states[new_weights], strict=self._job.is_region)
        for name in keys.unexpected_keys:
            if torch.is_tensor(states[False][name]) and not same_bits(
                states[False][name], states[True][name]
            ):
                raise KeyError(f"ModelNew has no parameter or buffer {name}. Name them as Model does")
        self._weights = {
            f"weight {name}": weight.clone()
            for name, weight in self._model.state_dict().items()
            if name in states[new_weights] and torch.is_tensor(weight)
        }

    def changed_surroundings(self) -> str | None:
        return self._surroundings.change()

    def run(self, inputs: list[Any], manner: Manner) -> Observation:
        arguments = self._guarded(inputs, manner.same_addresses)
        provenance = self._provenance if manner.closely else None
        ledger, threads = Ledger(provenance), []
        if provenance:
            provenance.begin(tensors_in(arguments))
        poison_scratch()
        with contextlib.ExitStack() as stack:
            if manner.closely:
                threads = stack.enter_context(conduct.late_threads(ledger.beside))
                if self._device.type == "cuda":
                    stack.enter_context(conduct.late_streams())
            if self._interpreter:
                stack.enter_context(self._interpreter.steer(manner))
            with launches.watch(self._watcher, self._device) as self._launches:
                with GuardedAllocations() as mode, ledger:
                    outputs = call(self._model, arguments, self._job.call_plan)
                sent = _sendable(outputs)  # at once, and on the current stream alone
                left_threads = any(thread.is_alive() for thread in threads)
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # an illegal access is raised here at the latest

        plain = {name: value for name, value in outputs.items() if type(value) is torch.Tensor}
        after = operands(self._model, arguments)
        forward = [value for name, value in plain.items() if not name.startswith("the gradient")]
        overruns = (each.overrun() for each in (*mode.allocations, *self._inputs))
        observation = Observation(
            outputs=sent,
            devices={name: value.device.type for name, value in plain.items()},
            misconduct=next(filter(None, overruns), None) or self._changed_operand(inputs, after),
            returned_view=shares_memory(forward, list(after.values())),
            overwrote_earlier_result=not all(same_bits(live, then) for live, then in self._earlier),
            launches=len(self._launches),
            operations=ledger.operations,
            all_from_pytorch=provenance is not None and provenance.all_from_pytorch(forward),
            left_threads=left_threads,
            interpreted_s=self._interpreter.spent_s if self._interpreter else 0.0,
            used_atomics=self._interpreter is not None and self._interpreter.used_atomics,
            precision_note=triton.precision_note() if self._interpreter else None,
        )
        self._earlier = [(live, sent[name]) for name, live in plain.items()]
        return observation

    def evidence(self) -> Evidence | None:
        """Of the last call."""
        return self._launches.evidence(self._model, self._path.read_text("utf-8", "replace"))

    def run_plainly(self, inputs: list[Any]) -> Leaves:
        """With no guard zones, which would hide an overrun from a sanitizer."""
        return _sendable(call(self._model, moved(inputs, self._device), self._job.call_plan))

    def compile_for(self, target: str, inputs: list[Any]) -> Compiled:
        self.load()
        with launches.compile_only(target) as first:
            self.run_plainly(inputs)
        with launches.compile_only(target) as warm:  # without what prepares the weights
            outputs = self.run_plainly(inputs)
        warm.resources = warm.resources or first.resources
        return Compiled(warm.evidence(self._model), {name: form_of(each) for name, each in outputs.items()})

    def compile_own_cuda(self, target: str, inputs: list[Any]) -> Evidence | str:
        """Or why this machine cannot."""

        def load_and_run() -> None:
            self.load()
            self.run_plainly(inputs)

        try:
            kernels = cuda.compile_own(load_and_run, target)
        except SetupError as error:
            return str(error)
        return Evidence(backend="cuda", launches=0, resources=tuple(kernels))

    def race(self, method: str, *args: Any) -> Any:
        """Calls a method of the timing's Race."""

        def snapshot(result: Any, inputs: list[Any]) -> Leaves:
            return _sendable(leaves(result) | effects_on_inputs(inputs, self._job.call_plan))

        if self._race is None:
            self._inputs, self._earlier = [], []
            self._race = pairing.Race(self._course, self._model, snapshot)
        return getattr(self._race, method)(*args)

    def _guarded(self, inputs: list[Any], same_addresses: bool) -> list[Any]:
        originals = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        layouts = [_layout(each.tensor) for each in self._inputs]
        if not (same_addresses and list(map(_layout, originals)) == layouts):
            self._inputs = [Guarded(tensor, self._device) for tensor in originals]
        for guarded, tensor in zip(self._inputs, originals, strict=True):
            guarded.fill(tensor)
        remaining = iter(self._inputs)
        return tree_map_only(torch.Tensor, lambda _: next(remaining).tensor, inputs)

    def _changed_operand(self, inputs: list[Any], after: dict[str, torch.Tensor]) -> str | None:
        for name, before in (leaves(inputs, "input") | self._weights).items():
            may_change = name in self._job.call_plan.effects or not torch.is_tensor(before)
            if not may_change and not same_bits(after[name], before):
                return f"changed its {name}. Write to new memory"
        return None


def _explain(error: BaseException, candidate: Path) -> str:
    causes = [error]
    while causes[-1].__cause__ and len(causes) < 5:
        causes.append(causes[-1].__cause__)
    frames = [frame for cause in causes for frame in traceback.extract_tb(cause.__traceback__)]
    own = [frame for frame in frames if frame.filename == str(candidate)]
    place = f" at line {own[-1].lineno} (`{own[-1].line}`)" if own else ""
    details = "".join(traceback.format_exception_only(error)).strip()
    if compiler_output := getattr(error, "stderr", None):
        details += f"\n{os.fsdecode(compiler_output)}"
    return f"raised{place}: {details[:4500]}"


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()


def _sendable(outputs: Leaves) -> Leaves:
    """Copies that need no class of the candidate's to be read."""

    def plain(value: Any) -> Any:
        if type(value) is torch.Tensor:
            return value.detach().to("cpu", copy=True)
        return f"{type(value).__name__}, a subclass of Tensor" if isinstance(value, torch.Tensor) else value

    return {name: plain(value) for name, value in outputs.items()}
