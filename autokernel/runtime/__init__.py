"""What kernels need in order to run. Every patch holds a copy, so it depends on torch alone."""

from .module import ProgramModule
from .program import Buffer, Call, CudaLaunch, Kernel, Launch, Library, Program

__all__ = ["Buffer", "Call", "CudaLaunch", "Kernel", "Launch", "Library", "Program", "ProgramModule"]
