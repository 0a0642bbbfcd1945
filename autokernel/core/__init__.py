"""Records and errors that every layer shares. Imports no torch."""
