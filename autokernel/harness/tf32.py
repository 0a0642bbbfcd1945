"""Switches TF32 for a while, for figures that are about TF32 itself."""

import contextlib
from collections.abc import Iterator

import torch


def tf32_is_on() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextlib.contextmanager
def tf32_matmuls(on: bool) -> Iterator[None]:
    # The older setter updates both of torch's flags. Inductor refuses to read them when they disagree.
    before = tf32_is_on()
    torch.backends.cuda.matmul.allow_tf32 = on
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
