"""Lowers the kernels whose products run on tensor cores."""
