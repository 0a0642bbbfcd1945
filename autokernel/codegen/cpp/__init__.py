"""Prints loop nests as C++ on the runtime's tile headers."""
