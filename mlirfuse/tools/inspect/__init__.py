"""The command mlirfuse-inspect."""
