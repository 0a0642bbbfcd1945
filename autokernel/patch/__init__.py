"""Writes the kernel folder and the diff that installs it."""
