"""Compares the search policies on tables of real measurements."""
