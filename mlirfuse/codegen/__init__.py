"""Carries out a plan: the vectoriser and math that both targets share."""
