"""Python views of functions, for analyses to read."""
