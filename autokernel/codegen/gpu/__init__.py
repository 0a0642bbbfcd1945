"""Tile programs fit for a GPU, which the Triton and the CUDA printer share."""
