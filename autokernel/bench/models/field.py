"""A patched model's race with more rivals than `verify` has. Lives in a Worker."""

import importlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from autokernel.bench.models.figures import FROZEN, ONNX_RUNTIME
from autokernel.core.profile import Ceilings
from autokernel.harness import baselines
from autokernel.harness.compare import leaves
from autokernel.harness.memory import tensors_in
from autokernel.harness.patched_model import PatchedModel
from autokernel.harness.peak_memory import peak_bytes
from autokernel.harness.race import EAGER, PATCHED
from autokernel.harness.twins import without_patch
from autokernel.profiling.floor import model_floor_ms

_SHARE_S = 2.0


class Field(PatchedModel):
    def baseline_names(self) -> list[str]:
        # The further rivals are set up for one call at one shape.
        is_one_call = not (self._steps or self._check.other_shapes)
        return [*super().baseline_names(), *([FROZEN, ONNX_RUNTIME] if is_one_call else [])]

    def add_baseline(self, name: str) -> None:
        if name == ONNX_RUNTIME:
            self._contenders[name] = _onnx_runtime(without_patch(self._model), self._check.draws[0])
            return
        with mock.patch.dict(baselines.BASELINES, {FROZEN: {"freezing": True, "cpp_wrapper": True}}):
            super().add_baseline(name)

    def floor_ms(self, profiled: Ceilings) -> float:
        draws = self._check.race_draws if self._check.other_shapes else self._check.draws[:1]
        return statistics.mean(
            model_floor_ms(without_patch(self._model), each, self._device, [profiled]) for each in draws
        )

    @torch.no_grad()
    def peaks(self) -> dict[str, int]:
        inputs = self._check.draws[0]
        return {
            PATCHED: peak_bytes(lambda: self._model(*inputs), self._device),
            EAGER: peak_bytes(lambda: self._contenders[EAGER](*inputs), self._device),
        }

    @torch.no_grad()
    def native_share(self) -> float:
        """Of a call's time, the part inside the patch's native calls."""
        native = importlib.import_module("..native", type(self._kernels).__module__)
        team, inside = native.load_team()[0], 0.0
        run_team = team.run_team

        def timed(*arguments: Any) -> int:
            nonlocal inside
            since = time.perf_counter()
            code = run_team(*arguments)
            inside += time.perf_counter() - since
            return code

        with mock.patch.object(team, "run_team", timed):
            start = time.perf_counter()
            while (whole := time.perf_counter() - start) < _SHARE_S:
                self._model(*self._check.draws[0])
        return inside / whole


@torch.no_grad()
def _onnx_runtime(model: torch.nn.Module, example: list[Any]) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, tuple(example), path, dynamo=True, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(*inputs: Any) -> list[torch.Tensor]:
        arrays = [leaf.numpy() for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        return list(map(torch.from_numpy, session.run(None, dict(zip(names, arrays, strict=True)))))

    for found, wanted in zip(run(*example), tensors_in(leaves(model(*example))), strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-3 * float(wanted.abs().max()))
    return run
