"""A session's views, served live or written into one file. Imports no torch."""
