"""Access to MLIR: the context, builders, and typed views of operations."""
