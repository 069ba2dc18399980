"""Small helpers that build ops."""
