"""What a patch's graph files are made with."""

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .executable import Binding, Executable
from .gpu_steps import build_together
from .link import build_side_by_side
from .miss import Miss, MissWarning
from .program import Program
from .replay import Replayer
from .sizes import evaluate

Sizes = tuple[int, ...]

_MOST_REPLAYED_SIZES = 32  # each holds its inputs and results


class GraphProgram:
    """A program as a function of a Dynamo graph's `arguments`: its inputs and weights, mixed.

    With `replay`, its launches are recorded in a CUDA graph for each set of weights and of sizes.
    Arguments may be sizes. The program holds only for those that meet its `conditions`.
    """

    def __init__(
        self,
        program: Program,
        arguments: Sequence[str],
        written: Sequence[str],
        results: Sequence[str | None],
        replay: bool = False,
        conditions: Sequence[str] = (),
    ) -> None:
        build_side_by_side(program)
        self._executable = Executable(program, shares_prepared=True)
        self._unbuilt = self._executable.gpu_steps
        self._arguments, self._conditions = arguments, conditions
        self._inputs, self._weights, self._written = (
            [arguments.index(name) for name in names] for names in (program.inputs, program.weights, written)
        )
        self._results = [None if name is None else program.outputs.index(name) for name in results]
        self._written_inputs = [place for place, name in enumerate(program.inputs) if name in written]
        self.writes_to_arguments = bool(written)
        self._replay, self._may_use_gpu = replay, True
        self._replayers: weakref.WeakKeyDictionary[Binding, dict[Sizes, Replayer]] = (
            weakref.WeakKeyDictionary()
        )
        self._sizes: list[int] | None = None  # their places among the arguments
        self._last_sharing: tuple[list[int], bool] = [], False

    @property
    def prepared_bytes(self) -> int:
        return self._executable.prepared_bytes

    @property
    def prepared_memory(self) -> dict[int, int]:
        return self._executable.prepared_memory

    @property
    def replay_bytes(self) -> int:
        return sum(
            each.held_bytes for sized in list(self._replayers.values()) for each in list(sized.values())
        )

    def refusal(self, values: Sequence[Any]) -> Miss | None:
        for condition in self._conditions:
            if not evaluate(condition, dict(zip(self._arguments, values, strict=True))):
                return Miss("inputs", f"the kernels need sizes with {condition}")
        if self.writes_to_shared_memory(values):
            return Miss("inputs", "the model writes to a tensor that shares memory with another")
        return None

    def writes_to_shared_memory(self, values: Sequence[Any]) -> bool:
        """The program orders its writes as if no argument had an alias."""
        if not self._written:
            return False
        addresses = [0 if isinstance(value, int) else value.data_ptr() for value in values]
        known, shares = self._last_sharing
        if addresses != known:
            storages = [
                0 if isinstance(value, int) else value.untyped_storage().data_ptr() for value in values
            ]
            counts = Counter(storages)
            shares = any(storages[place] and counts[storages[place]] > 1 for place in self._written)
            self._last_sharing = addresses, shares
        return shares

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        inputs, weights = (
            list(map(values.__getitem__, self._inputs)),
            list(map(values.__getitem__, self._weights)),
        )
        gpu = _gpu_of(values) if self._may_use_gpu else None
        if self._sizes is None:
            self._sizes = [place for place, value in enumerate(values) if type(value) is int]
        self._may_use_gpu = gpu is not None  # a graph's fingerprint holds the kind of its devices
        outputs: Sequence[Any]
        if gpu is None:
            outputs = self._executable(inputs, weights)
        else:
            with torch.cuda.device(gpu):  # statements that make a tensor make it on the current GPU
                sizes = tuple(map(values.__getitem__, self._sizes))
                outputs = self._run_on_gpu(gpu, inputs, weights, sizes)
        return tuple([None if place is None else outputs[place] for place in self._results])

    def _run_on_gpu(
        self, gpu: torch.device, inputs: list[Any], weights: list[Any], sizes: Sizes
    ) -> Sequence[Any]:
        if torch.cuda.is_current_stream_capturing():  # the caller is recording a graph of its own
            return self._executable(inputs, weights)
        if self._unbuilt:
            build_together(self._unbuilt, gpu)
            self._unbuilt = []
        outputs = self._run_unless_stale(gpu, inputs, weights, sizes)
        if outputs is None:
            self._executable.unbind(weights)
            outputs = self._run_bound(self._executable.bind(weights, on_gpu=True), gpu, inputs, sizes)
        return outputs

    def _run_unless_stale(
        self, gpu: torch.device, inputs: list[Any], weights: list[Any], sizes: Sizes
    ) -> Sequence[Any] | None:
        binding = self._executable.bind(weights, on_gpu=True)
        run, samples = (
            functools.partial(self._run_bound, binding, gpu, inputs, sizes),
            binding.watch.gpu_samples,
        )
        if self.writes_to_arguments:  # it cannot be run again
            return run() if samples.unchanged() else None
        return samples.beside(run)

    def _run_bound(
        self, binding: Binding, gpu: torch.device, inputs: list[Any], sizes: Sizes
    ) -> Sequence[Any]:
        launch = functools.partial(self._executable.run, binding)
        replayers = self._replayers.setdefault(binding, {})
        if sizes not in replayers:
            if not self._replay or len(replayers) >= _MOST_REPLAYED_SIZES:
                return launch(inputs)
            replayers[sizes] = Replayer(gpu, self._written_inputs, binding.constants.values())
        return replayers[sizes](launch, inputs)


def _gpu_of(values: Sequence[Any]) -> torch.device | None:
    return next((value.device for value in values if not isinstance(value, int) and value.is_cuda), None)


def through_inductor(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    """`function`, which has no effects, compiled. Where Inductor cannot build, it runs as it is."""
    current = torch.compile(function, dynamic=False, mode=mode)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        nonlocal current
        try:
            return current(*args)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            warnings.warn(f"{function.__name__} runs without Inductor: {error}", MissWarning, stacklevel=2)
            current = function
            return function(*args)

    return run


def through_autotuned_inductor(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a GPU, where Inductor times its own products against cuBLAS. The program records the graph."""
    return through_inductor(function, "max-autotune-no-cudagraphs")
