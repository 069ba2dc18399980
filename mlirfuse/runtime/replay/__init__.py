"""CUDA graphs with eager's semantics, for calls that the host holds back."""
