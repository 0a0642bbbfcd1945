"""Prints tile programs as CUDA C++, onto the headers in runtime/include/ak/cuda."""
