"""Builds and inspects the kernels of each language."""

import importlib.util
import sys

from autokernel.backends import targets
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend


def require(backend: Backend, target: str | None = None) -> None:
    """Raises SetupError unless this machine can build kernels for `backend`."""
    if backend == "cpp":
        from autokernel.runtime.build import BuildError, find_compiler  # imports torch

        if target is not None:
            raise SetupError(
                f"The target {target} is for Triton or CUDA. C++ is built for this machine: leave it out."
            )
        try:
            find_compiler()
        except BuildError as error:
            raise SetupError(str(error)) from error
        return
    is_nvidia = target is None or targets.find(target).is_nvidia
    if backend == "cuda":
        if not is_nvidia:
            raise SetupError(f"CUDA does not compile for AMD's {target}. Use --backend triton.")
        from autokernel.backends import cuda  # imports torch

        cuda.require(target)
    elif importlib.util.find_spec("triton") is None:
        raise SetupError(f"The triton back end needs Triton. Run: {sys.executable} -m pip install triton")
