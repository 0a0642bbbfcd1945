"""Switches TF32 for a while, for figures that are about TF32 itself."""

import contextlib
from collections.abc import Iterator

import torch

from autokernel.runtime.tf32 import tf32_allowed


@contextlib.contextmanager
def tf32_matmuls(on: bool) -> Iterator[None]:
    # This setter updates all of torch's flags, which it refuses to read when they disagree.
    before = tf32_allowed().matmuls
    torch.set_float32_matmul_precision("high" if on else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("high" if before else "highest")
