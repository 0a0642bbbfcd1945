"""The kernels of one patch folder: which graphs they replace, and how often they ran."""

import importlib
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .build import BuildError
from .chip import wrong_cpu, wrong_gpu
from .dynamo import GraphFunction, Traced
from .entry import EntryCall
from .fingerprint import fingerprint
from .graph import GraphProgram
from .memory import scratch_bytes
from .miss import Miss, MissError, MissWarning, failed_build
from .native import load_team
from .varying import Axes

_OTHER_GRAPH = (
    "this call's graph differs from the verified ones. If the model, its adapters or a library have changed, "
    "run autokernel optimize again"
)


@dataclass
class CallRecord:
    """What one call of the model ran."""

    graphs: int = 0
    ran_kernels: bool = False
    miss: Miss | None = None


class KernelSet:
    """`graphs` have a module `graph_<fingerprint>` in `package`. `plain_graphs` were left to PyTorch.

    `entry_modules` are the paths of the modules whose calls are traced, each with its axes that vary.
    """

    def __init__(
        self,
        package: str,
        *,
        graphs: Sequence[str],
        plain_graphs: Sequence[str],
        signatures: Sequence[str],
        placement: Mapping[str, Any],
        target: str | None,
        vector_isa: str,
        entry_modules: Mapping[str, Axes] | None = None,
    ) -> None:
        self.entry_modules = entry_modules or {"": {}}
        self.placement = placement  # the device, the dtype that the model was cast to, and --dynamic
        self._target = target
        self.entries: dict[Hashable, Traced] = {}  # the gates share them
        self.unknown_graphs: set[str] = set()
        self.first_misses: dict[str, Miss] = {}  # by kind
        self.package = package
        self._graphs = graphs
        self._plain_graphs = plain_graphs
        self._signatures = signatures
        self._loaded: dict[str, GraphFunction | Miss] = {}
        self._proven: set[str] = set()  # the graphs whose kernels have run
        self._wrong_cpu = None if target else wrong_cpu(vector_isa)
        self._hits = 0
        self._misses: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._thread = threading.local()

    @property
    def record(self) -> CallRecord:
        """Of the call that this thread is in."""
        return self._thread.record

    def stats(self) -> dict[str, Any]:
        """Calls that ran kernels, and calls that ran original code, by kind of miss."""
        with self._counting:
            return {"hits": self._hits, "misses": dict(self._misses)}

    def extra_memory(self) -> dict[str, int]:
        """The bytes that are held between calls, beside the model's own, over all instances."""
        programs = [found for found in list(self._loaded.values()) if isinstance(found, GraphProgram)]
        prepared = {at: size for program in programs for at, size in program.prepared_memory.items()}
        return {
            "prepared_weights": sum(prepared.values()),
            "scratch": scratch_bytes(),
            "cuda_graphs": sum(program.replay_bytes for program in programs),
        }

    def refusal(self, signature: str) -> Miss | None:
        if signature not in self._signatures:
            return Miss(
                "inputs", f"the inputs are {signature}, but verified were {' or '.join(self._signatures)}"
            )
        return self._wrong_cpu

    def count_miss(self, miss: Miss, *, strict: bool) -> None:
        with self._counting:
            self._misses[miss.kind] += 1
            first = miss.kind not in self.first_misses
            self.first_misses.setdefault(miss.kind, miss)
        if strict:
            raise MissError(f"{self.package} cannot use its kernels ({miss.kind}): {miss.reason}")
        if first:
            message = f"{self.package} runs the original code ({miss.kind}): {miss.reason}"
            warnings.warn(message, MissWarning, stacklevel=7)

    def recorded(self, run: Callable[[EntryCall], Any], call: EntryCall) -> tuple[Any, CallRecord]:
        outer = getattr(self._thread, "record", None)
        record = self._thread.record = CallRecord()
        try:
            result = run(call)
        finally:
            self._thread.record = outer
        with self._counting:
            self._hits += record.ran_kernels
        return result, record

    def backend(self, graph_module: torch.fx.GraphModule, example_inputs: list[Any]) -> GraphFunction:
        """The Dynamo back end: the graph's kernels if it has any, or else the graph as it is."""
        name = fingerprint(graph_module, example_inputs)
        # The gate looks at parameters and inputs only; any other tensor shows up here.
        needs_gradients = torch.is_grad_enabled() and any(
            isinstance(value, torch.Tensor) and value.requires_grad for value in example_inputs
        )
        refusal = Miss("gradients", "a tensor of the model requires gradients") if needs_gradients else None
        if self._target and not refusal:
            refusal = wrong_gpu(self._target, example_inputs)

        def run(*args: Any) -> Any:
            found = refusal or self._find(name)
            if isinstance(found, GraphProgram):
                found = found.refusal(args) or found
            record = self.record
            record.graphs += 1
            if not callable(found):
                record.miss = record.miss or found
                return graph_module.forward(*args)
            try:
                results = found(*args)
            except Exception as error:
                # A GPU's kernels are built at their first launch, and Triton fails in ways of its own.
                may_repeat = name not in self._proven and not getattr(found, "writes_to_arguments", False)
                if not (may_repeat or isinstance(error, BuildError)):
                    raise
                miss = failed_build(error)
            else:
                self._proven.add(name)
                record.ran_kernels = True
                return results
            results = graph_module.forward(*args)  # this raises too if the inputs were at fault
            record.miss = self._loaded[name] = miss
            return results

        return run

    def _find(self, name: str) -> GraphFunction | Miss | None:
        if name in self._plain_graphs:
            return None
        if name not in self._graphs:
            self.unknown_graphs.add(name)
            return Miss("graph", _OTHER_GRAPH)
        if name not in self._loaded:
            try:
                if not self._target:
                    load_team()  # or a missing compiler would show only in the middle of a call
                self._loaded[name] = importlib.import_module(f"{self.package}.graph_{name}").load()
            except Exception as error:
                self._loaded[name] = failed_build(error)
        return self._loaded[name]
