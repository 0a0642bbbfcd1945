"""What a coder is told about each back end."""
