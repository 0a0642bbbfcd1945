"""The built-in generator: from a problem's graph to C++, Triton or CUDA."""
