"""Names the machine that a measurement belongs to."""

import torch

from autokernel.core.profile import Hardware
from autokernel.runtime.chip import gpu_target


def describe_hardware(device: torch.device) -> Hardware:
    on_gpu = device.type == "cuda"
    return Hardware(
        device=device.type,
        name=torch.cuda.get_device_name(device) if on_gpu else torch.cpu.get_capabilities()["cpu_name"],
        vector_isa=torch.backends.cpu.get_cpu_capability(),
        threads=torch.get_num_threads(),
        torch_version=str(torch.__version__),
        target=gpu_target(device) if on_gpu else None,
    )
