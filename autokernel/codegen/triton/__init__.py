"""Prints loop nests as Triton."""
