"""Whether this processor is the kind that the kernels were verified on."""

import functools

import torch


@functools.cache
def gpu_target(device: torch.device) -> str:
    """Such as sm_90, or gfx942 for AMD."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"
