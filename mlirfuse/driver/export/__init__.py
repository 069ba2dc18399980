"""Compiles a model ahead of time, for a file."""
