"""Plans for the CPU."""
