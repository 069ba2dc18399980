"""What a pass is."""

from typing import ClassVar

from torch_mlir import ir


class Pass:
    """A frozen dataclass whose fields are its options. Its docstring is its reference entry."""

    name: ClassVar[str]

    def run(self, module: ir.Module) -> None:
        """Rewrite `module` in place. Raises `LocatedError` on IR that the pass cannot take."""
        raise NotImplementedError
