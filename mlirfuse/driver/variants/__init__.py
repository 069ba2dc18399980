"""Picks, compiles and tunes the variant of each kernel for a call's sizes."""
