"""Decides which candidate to ask for next. Nothing here does I/O."""
