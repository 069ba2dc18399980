"""A kernel's arguments, in the order that `mlirfuse.launch` packs them."""

from collections.abc import Iterable

from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.tiles.kernel import TiledKernel


def argument_types(kernel: TiledKernel, index_type: str) -> list[str]:
    sizes = [index_type] * (len(kernel.symbols) + len(kernel.launch.parameters))
    pointers = ["ptr"] * (len(kernel.buffers) + 2)
    return [*sizes, *["i64"] * len(kernel.launch.divisors), *kernel.parameters, *pointers]


class Arguments:
    """`values` has one of each of `argument_types`."""

    def __init__(self, kernel: TiledKernel, values: Iterable[Value]) -> None:
        rest = iter(values)
        self.sizes = [next(rest) for _ in (*kernel.symbols, *kernel.launch.parameters)]
        self.reciprocals = [next(rest) for _ in kernel.launch.divisors]
        self.scalars = [next(rest) for _ in kernel.parameters]
        self.pointers = {buffer: next(rest) for buffer in kernel.buffers}
        self.workspace, self.counters = rest
