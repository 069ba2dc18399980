"""Loop nests and threads for the CPU."""
