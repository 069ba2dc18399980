"""A torch.compile backend that fuses reductions through MLIR."""
