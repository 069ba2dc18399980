"""Passes on host functions."""
