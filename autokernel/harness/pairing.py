"""Times a candidate against its eager reference, with weights as cold as they are in the model."""

import copy
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autokernel.core.evaluation import Timing
from autokernel.harness.timing import interleave, paired_speedup

_MOST_COPIES = 64
_MOST_BYTES_PER_SIDE = 100 << 20
_SECONDS = 0.4
_TURN_S = 0.004


def copies_needed(weight_bytes: int, working_set_bytes: int) -> int:
    if not weight_bytes:
        return 1
    wanted = math.ceil(working_set_bytes / weight_bytes)
    return max(1, min(wanted, _MOST_COPIES, _MOST_BYTES_PER_SIDE // weight_bytes))


class Rotation:
    """Each call goes to the next copy of a model."""

    def __init__(self, models: Sequence[Callable[..., Any]], inputs: list[Any], device: torch.device) -> None:
        self._models = itertools.cycle(models)
        self._inputs = copy.deepcopy(inputs)
        self._on_gpu = device.type == "cuda"
        for _ in range(len(models) + 2):  # builds, packs and faults in every copy
            self()

    def __call__(self) -> Any:
        output = next(self._models)(*self._inputs)
        if self._on_gpu:
            torch.cuda.synchronize()
        return output


def race(reference: Rotation, candidate: Rotation) -> Timing:
    samples = interleave({"reference": reference, "candidate": candidate}, seconds=_SECONDS, turn_s=_TURN_S)
    speedup, interval = paired_speedup(samples["reference"], samples["candidate"])
    return Timing(
        reference_ms=statistics.median(samples["reference"]),
        candidate_ms=statistics.median(samples["candidate"]),
        speedup=speedup,
        interval=interval,
    )
