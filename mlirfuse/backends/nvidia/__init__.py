"""Thread layouts and cooperation for NVIDIA GPUs."""
