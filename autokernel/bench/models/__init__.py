"""Whole models on the CPU, against all that a user could pick instead."""
