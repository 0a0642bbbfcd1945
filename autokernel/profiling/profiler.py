"""The worker's side of profiling: it holds the user's model between the steps."""

from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from autokernel.capture.entries import Entries, find_entries
from autokernel.capture.graphs import CapturedGraph, capture_entries
from autokernel.capture.identity import source_hashes, weights_hash
from autokernel.capture.left_out import left_out
from autokernel.capture.model_file import ModelFile
from autokernel.capture.placement import resolve
from autokernel.core.profile import Ceilings, Hardware, ModelIdentity, Placement, Profile
from autokernel.harness.hardware import describe_hardware
from autokernel.profiling.hotspots import rank_hotspots
from autokernel.profiling.machine import highest, measure_ceilings
from autokernel.profiling.measure import measure


class Profiler:
    """Call `load`, `capture` and `profile`, in that order."""

    def load(self, model_path: Path, placement: Placement) -> tuple[ModelIdentity, Hardware]:
        self._placement = resolve(placement)
        self._file = ModelFile(model_path, self._placement)
        self._model = self._file.build()
        self._inputs = self._file.inputs()
        # A call may write to buffers, and may import further files.
        weights = weights_hash(self._model)
        self._file.run(self._model, self._inputs)
        self._identity = ModelIdentity(sources=source_hashes(self._file.path), weights=weights)
        held = [*self._model.parameters(), *self._model.buffers(), *tree_leaves(self._inputs)]
        tensors = [tensor for tensor in held if isinstance(tensor, torch.Tensor)]
        self._device = torch.device(self._placement.device)
        largest = max(filter(torch.is_floating_point, tensors), key=torch.numel, default=torch.empty(0))
        self._dtype = str(largest.dtype).removeprefix("torch.")
        self._graphs: list[CapturedGraph] = []
        self._notes: list[str] = []
        self._entries, self._signatures = Entries({}, []), list[str]()
        self._ceilings: list[Ceilings] = []
        return self._identity, describe_hardware(self._device)

    def capture(self) -> None:
        self._ceilings = [measure_ceilings(self._device, self._dtype)]
        for_gpu = self._placement.for_gpu
        self._entries = find_entries(self._file, self._model)
        self._graphs, self._notes, self._signatures = capture_entries(
            self._file, self._model, self._entries, for_gpu
        )
        if self._entries.probes:
            others = ", ".join(probe.title for probe in self._entries.probes)
            self._notes.append(
                f"Shapes vary. Calls and shares count the example and one call each on {others}."
            )
        elif not self._entries.modules and (self._placement.dynamic or self._file.dynamic_dims):
            why = "the model runs at no other size" + ", or it generates on a GPU" * for_gpu
            self._notes.append(f"The patch serves only the shapes of get_inputs(): {why}.")

    def profile(self, folder: Path) -> Profile:
        self._measure_ceilings_again()
        times = measure(lambda: self._file.run(self._model, self._inputs), self._graphs, self._device)
        self._measure_ceilings_again()
        ceilings = highest(self._ceilings)
        hotspots = rank_hotspots(
            self._graphs, times, ceilings, folder, self._device, bool(self._entries.modules)
        )
        regions = [region for hotspot in hotspots for region in hotspot.occurrences]
        return Profile(
            identity=self._identity,
            hardware=describe_hardware(self._device),
            ceilings=ceilings,
            dtype=self._dtype,
            signature=self._file.signature(self._model),
            eager_ms=times.model_ms,
            graphs=tuple(graph.record for graph in self._graphs),
            hotspots=tuple(hotspots),
            placement=self._placement,
            gpu=times.gpu,
            notes=(*self._notes, *left_out(self._graphs, regions), *times.notes),
            entry_modules=self._entries.modules,
            signatures=tuple(self._signatures if self._entries.modules else ()),
        )

    def _measure_ceilings_again(self) -> None:
        """A neighbour on a shared processor can halve every rate for seconds."""
        if self._device.type == "cpu" or not self._ceilings:
            self._ceilings.append(measure_ceilings(self._device, self._dtype))
