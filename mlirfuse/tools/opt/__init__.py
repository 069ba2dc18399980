"""The command mlirfuse-opt."""
