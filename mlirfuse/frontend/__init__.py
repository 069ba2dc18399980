"""From torch's graphs to MLIR."""
