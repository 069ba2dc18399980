"""Lowerings of tile ops for each target, and the way on to machine code."""
