"""What a printer makes of one tile program, and the choices that it offers."""

from dataclasses import dataclass

import torch

from autokernel.codegen.candidate import PrintedStep
from autokernel.codegen.kernels import Kernel, reads
from autokernel.runtime.tf32 import tf32_allowed


@dataclass(frozen=True)
class Function:
    text: str
    step: PrintedStep
    is_library: bool = False  # then the text is Python, and needs the template view.j2
    helpers: tuple[str, ...] = ()  # the texts of functions that it calls


def operands(kernel: Kernel, *sizes: str) -> str:
    return f"reads={[*(tensor.name for tensor in reads(kernel)), *sizes]}, writes={[kernel.target.name]}"


def has_tensor_cores(dtype: torch.dtype) -> bool:
    """fp32 may use them only if the user's settings give the baseline TF32 too."""
    return dtype != torch.float32 or tf32_allowed().matmuls
