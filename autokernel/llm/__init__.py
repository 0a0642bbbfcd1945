"""Clients of hosted and local language models."""
