"""Builds and inspects the kernels of each language."""
