"""Whether this processor is the kind that the kernels were verified on."""

import functools
from collections.abc import Sequence

import torch

from .miss import Miss


@functools.cache
def gpu_target(device: torch.device) -> str:
    """Such as sm_90, or gfx942 for AMD."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def wrong_gpu(verified: str, values: Sequence[object]) -> Miss | None:
    gpus = {value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
    if other := next((target for target in map(gpu_target, gpus) if target != verified), None):
        return Miss("gpu", f"this GPU is {other}, but the kernels were verified on {verified}")
    return None


def wrong_cpu(verified_isa: str) -> Miss | None:
    isa = torch.backends.cpu.get_cpu_capability()
    if isa == verified_isa:
        return None
    return Miss("cpu", f"this processor has {isa}, but the kernels were verified with {verified_isa}")
