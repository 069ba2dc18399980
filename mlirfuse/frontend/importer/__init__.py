"""Imports FX nodes into MLIR."""
