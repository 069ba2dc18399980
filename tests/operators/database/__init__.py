"""Runs PyTorch's operator database through mlirfuse. `tests/operators/run.py` is the command."""
