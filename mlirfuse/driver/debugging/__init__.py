"""Checks against eager, reproducers, and records for dumps and reports."""
