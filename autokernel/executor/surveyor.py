"""Looks at a Ray node's devices and compilers. Lives in a Worker, and spares it the harness's imports."""

import torch

from autokernel.core.profile import Hardware
from autokernel.harness.hardware import describe_hardware
from autokernel.runtime.build import BuildError
from autokernel.runtime.cuda_build import find_nvcc


class Surveyor:
    def processor(self) -> Hardware:
        return describe_hardware(torch.device("cpu"))

    def gpus(self) -> list[Hardware]:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [describe_hardware(torch.device("cuda", index)) for index in range(count)]

    def has_nvcc(self) -> bool:
        try:
            return bool(find_nvcc())
        except BuildError:
            return False
