"""The matmul template for the CPU."""
