"""Connects the parts: optimize, resume, assemble, export and verify."""
