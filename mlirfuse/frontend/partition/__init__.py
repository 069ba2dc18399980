"""Decides which nodes become kernels, and cuts the graph into regions."""
