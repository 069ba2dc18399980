"""The lowering of a matrix product for the CPU."""
