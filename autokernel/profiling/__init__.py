"""Measures where a model spends its time, and how far that is from the machine's ceilings."""
