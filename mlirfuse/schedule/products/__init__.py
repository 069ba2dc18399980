"""Plans for kernels that sum products."""
