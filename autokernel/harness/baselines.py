"""The torch.compile settings that a patch has to beat."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
import torch._inductor.freezing
from torch._dynamo.utils import counters

from autokernel.core.errors import SetupError
from autokernel.harness.tf32 import tf32_matmuls
from autokernel.harness.twins import with_own_modules

# By the name under which each is reported: Inductor's settings.
BASELINES: dict[str, dict[str, Any]] = {
    "torch.compile(model)": {},
    "torch.compile(model) with TORCHINDUCTOR_FREEZING=1 TORCHINDUCTOR_CPP_WRAPPER=1 "
    "TORCHINDUCTOR_MAX_AUTOTUNE=1": {"freezing": True, "cpp_wrapper": True, "max_autotune": True},
}
_FROZEN = "TORCHINDUCTOR_FREEZING=1 TORCHINDUCTOR_CPP_WRAPPER=1"
_DEFAULT, _TUNED = BASELINES.values()
# The first makes an axis dynamic once it has seen it change.
VARYING_BASELINES: dict[str, dict[str, Any]] = {
    "torch.compile(model)": _DEFAULT,
    f"torch.compile(model, dynamic=True) with {_FROZEN}": {"freezing": True, "cpp_wrapper": True},
    f"torch.compile(model, dynamic=True) with {_FROZEN} TORCHINDUCTOR_MAX_AUTOTUNE=1": _TUNED,
}
# A network that has no `generation_config` keeps its own cache.
GENERATION_BASELINES: dict[str, dict[str, Any]] = {
    "torch.compile(forward) with a static cache": _DEFAULT,
    f"torch.compile(forward) with a static cache and {_FROZEN} TORCHINDUCTOR_MAX_AUTOTUNE=1": _TUNED,
}
MAX_AUTOTUNE = 'torch.compile(model, mode="max-autotune")'
GPU_BASELINES: dict[str, dict[str, Any]] = {
    "torch.compile(model)": {},
    MAX_AUTOTUNE: torch._inductor.list_mode_options("max-autotune"),  # with CUDA graphs
}
# Raced for information only. By name: the baseline that it repeats with TF32 on, or None for eager.
WITH_TF32 = {"eager with TF32": None, f"{MAX_AUTOTUNE} with TF32": MAX_AUTOTUNE}
_WARM_PASSES = 4
# Contenders share the model's code objects, and with them Dynamo's count of recompiles.
_RECOMPILE_LIMIT = 64


def compile_baseline(
    name: str, model: torch.nn.Module, draws: Sequence[list[Any]], steps: Collection[str] = ()
) -> Callable[..., Any]:
    """The compiled model, warm on every draw. Raises SetupError if it is not what its name says.

    With `steps`, the modules at those paths are compiled, and the loop around them is not.
    """
    settings = (BASELINES | VARYING_BASELINES | GENERATION_BASELINES | GPU_BASELINES)[name]
    compiled: Callable[..., Any]
    if steps:
        compiled = _compiled_at(model, steps, settings)
    else:
        compiled = torch.compile(model, options=dict(settings), dynamic="dynamic=True" in name or None)
    graphs_before = _graphs_compiled()
    # `options` reach only Inductor. Dynamo must see `freezing` too, or it hands over no weights to fold.
    with (
        torch._inductor.config.patch(settings),
        torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, suppress_errors=False),
        _counting_frozen_weights() as frozen,
        torch.no_grad(),
    ):
        _warm(compiled, draws)
    if _graphs_compiled() == graphs_before:
        raise SetupError("torch.compile compiled no graph, so it would run eager")
    if settings.get("freezing") and any(True for _ in model.parameters()) and not any(frozen):
        raise SetupError("freezing folded no weight")
    return compiled


def _compiled_at(model: torch.nn.Module, steps: Collection[str], settings: dict[str, Any]) -> torch.nn.Module:
    own = with_own_modules(model, steps)
    for module in map(own.get_submodule, steps):
        module.forward = torch.compile(module.forward, options=dict(settings))
        if hasattr(module, "generation_config"):
            module.generation_config = copy.deepcopy(module.generation_config)
            module.generation_config.cache_implementation = "static"  # type: ignore[union-attr]
    return own


def with_tf32(name: str, model: torch.nn.Module, draws: Sequence[list[Any]]) -> Callable[..., Any]:
    """One of WITH_TF32. Dynamo guards on the switch, so its code is not the baseline's."""
    with tf32_matmuls(True), torch.no_grad():
        repeated = WITH_TF32[name]
        inner = compile_baseline(repeated, model, draws) if repeated else model
        inner(*copy.deepcopy(draws[0]))
    return tf32_matmuls(True)(lambda *inputs: inner(*inputs))


def _warm(compiled: Callable[..., Any], draws: Sequence[list[Any]]) -> None:
    for _ in range(_WARM_PASSES):
        before = _graphs_compiled()
        for inputs in draws:
            compiled(*copy.deepcopy(inputs))
        if _graphs_compiled() == before:
            return
    raise SetupError("torch.compile keeps recompiling")


def _graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"]


@contextlib.contextmanager
def _counting_frozen_weights() -> Iterator[list[int]]:
    """How many inputs freezing turned into constants, graph by graph."""
    counts: list[int] = []
    freeze = torch._inductor.freezing.freeze

    def counting(dynamo_graph: Any, aten_graph: Any, inputs: Any) -> Any:
        graph, kept = freeze(dynamo_graph, aten_graph, inputs)
        counts.append(len(inputs) - len(kept))
        return graph, kept

    with mock.patch.object(torch._inductor.freezing, "freeze", counting):
        yield counts
