"""Looks at a machine's devices and compilers. Lives in a Worker, and spares it the harness's imports."""

import torch

from autokernel.core.profile import Hardware
from autokernel.harness.hardware import describe_hardware
from autokernel.runtime.build import BuildError
from autokernel.runtime.cuda_build import find_nvcc


class Surveyor:
    def inventory(self) -> list[Hardware]:
        """The processor, then each visible GPU."""
        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        return [describe_hardware(torch.device(name)) for name in ("cpu", *(f"cuda:{gpu}" for gpu in gpus))]

    def free_gpu_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def has_nvcc(self) -> bool:
        try:
            return bool(find_nvcc())
        except BuildError:
            return False
