"""Results on stdout, for a person or as JSON."""
