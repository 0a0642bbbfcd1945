"""Optimizes a PyTorch model's kernels and hands back a verified patch."""
