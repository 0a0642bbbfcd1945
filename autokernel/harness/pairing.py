"""Times a candidate against its eager reference. A region's is timed as it would run in its model."""

import copy
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autokernel.core.measurement import Timing
from autokernel.harness.timing import interleave, paired_speedup
from autokernel.runtime import Call, Program
from autokernel.runtime.executable import Executable

_MOST_COPIES = 64
_COPIES_WITHOUT_WEIGHTS = 8
_MOST_BYTES_PER_SIDE = 100 << 20
_SECONDS = 0.4
_TURN_S = 0.004


def copies_needed(weight_bytes: int, working_set_bytes: int) -> int:
    """Enough sets of weights that each is as cold as in the model."""
    if not weight_bytes:
        return _COPIES_WITHOUT_WEIGHTS
    wanted = math.ceil(working_set_bytes / weight_bytes)
    return max(1, min(wanted, _MOST_COPIES, _MOST_BYTES_PER_SIDE // weight_bytes))


def in_turn(models: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        for model in models:
            outputs = model(*inputs)
        return outputs

    return run


def joined(
    candidate: type[torch.nn.Module],
    state: Mapping[str, torch.Tensor],
    copies: int,
    inputs: int,
    outputs: int,
) -> Callable[..., Any]:
    """One call per copy of a region's weights, linked as assembly links them: with no Python between."""
    weights = {f"w{i}.{n}": state[f"w{i}"].clone() for n in range(copies) for i in range(len(state))}
    names = [f"x{i}" for i in range(inputs)]
    calls = [
        Call(
            candidate, names, [f"w{i}.{n}" for i in range(len(state))], [f"y{i}.{n}" for i in range(outputs)]
        )
        for n in range(copies)
    ]
    executable = Executable(Program(names, calls[-1].outputs, calls, list(weights)))
    tensors = list(weights.values())

    def run(*given: torch.Tensor) -> Any:
        results = executable(given, tensors)
        return results[0] if outputs == 1 else tuple(results)

    return run


def race(
    reference: Callable[..., Any], candidate: Callable[..., Any], inputs: list[Any], calls: int, on_gpu: bool
) -> Timing:
    """Each side makes `calls` calls at a time. The times are for one."""

    def contender(model: Callable[..., Any]) -> Callable[[], None]:
        own_inputs = copy.deepcopy(inputs)

        def run() -> None:
            model(*own_inputs)
            if on_gpu:
                torch.cuda.synchronize()

        run()  # builds, packs and faults in every copy
        run()
        return run

    contenders = {"candidate": contender(candidate), "reference": contender(reference)}
    samples = interleave(contenders, seconds=_SECONDS, turn_s=_TURN_S)
    speedup, interval = paired_speedup(samples["reference"], samples["candidate"])
    return Timing(
        reference_ms=statistics.median(samples["reference"]) / calls,
        candidate_ms=statistics.median(samples["candidate"]) / calls,
        speedup=speedup,
        interval=interval,
    )
