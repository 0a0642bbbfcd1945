"""The only correctness check and the only timer."""
