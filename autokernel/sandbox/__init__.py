"""Child processes with limits, and the containment of those that run candidate code."""
