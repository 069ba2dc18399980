"""mlirfuse-opt, mlirfuse-inspect and explain."""
