"""The file that `mlirfuse.export` writes, and what runs it."""
