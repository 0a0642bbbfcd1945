"""Benchmarks of autokernel itself."""
