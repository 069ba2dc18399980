"""Runs the levels in order, from a captured graph to kernels that can be launched."""
