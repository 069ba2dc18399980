"""Runs compiled regions: variants, launches and caches."""
