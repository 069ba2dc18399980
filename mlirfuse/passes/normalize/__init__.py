"""Rewrites linalg that other tools wrote into the form that `Program` reads."""
