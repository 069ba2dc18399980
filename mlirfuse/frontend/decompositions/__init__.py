"""The operators that AOTAutograd takes apart before we see them."""

from mlirfuse.frontend.decompositions.table import decompositions

__all__ = ["decompositions"]
