"""Where the user's settings let PyTorch compute fp32 in TF32."""

from typing import Any, NamedTuple

import torch


class Tf32(NamedTuple):
    matmuls: bool
    convolutions: bool  # on by default


def tf32_allowed() -> Tf32:
    backends: Any = torch.backends
    return Tf32(backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.conv.fp32_precision == "tf32")
