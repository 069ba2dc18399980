"""Heuristics: facts in, a plan and its reason out. Imports neither MLIR nor torch."""
