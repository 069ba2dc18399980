"""Fusion around matrix products."""
