"""Runs the math library on arrays and measures its error."""
