"""Builds and inspects the kernels of each language."""

import importlib.util
import re
import sys

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend


def require(backend: Backend, target: str | None = None) -> None:
    """Raises SetupError unless this machine can build kernels for `backend`."""
    if backend == "cpp":
        from autokernel.runtime.build import BuildError, find_compiler  # imports torch

        if target is not None:
            raise SetupError(
                f"The target {target} is for Triton. C++ is built for this machine: leave it out."
            )
        try:
            find_compiler()
        except BuildError as error:
            raise SetupError(str(error)) from error
    elif importlib.util.find_spec("triton") is None:
        raise SetupError(f"The triton back end needs Triton. Run: {sys.executable} -m pip install triton")
    elif target is not None and not re.fullmatch(r"sm_\d{2,3}", target):
        raise SetupError(f"{target!r} is not a GPU target. Name an NVIDIA architecture, such as sm_90.")
