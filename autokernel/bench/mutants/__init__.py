"""Seeded faults in generated kernels, to measure what the harness lets through."""
