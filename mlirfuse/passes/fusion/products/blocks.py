"""A chain of nests, and the blocks of rows that it runs on."""

from dataclasses import dataclass

from mlirfuse.ir.views.nodes import Buffer
from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import ZERO, Atom, Expr


@dataclass(frozen=True)
class Blocks:
    """Each of so many `batches` has so many `rows` and `columns`.

    A block is `count` rows from `first` on. Of each row it needs only the columns from so many
    `before` it to so many `after` it, which for the whole block are `length` from `column` on.
    """

    batches: Expr
    rows: Expr
    columns: Expr
    before: Expr
    after: Expr
    batch: Atom
    first: Atom
    count: Atom
    column: Atom
    length: Atom

    @property
    def symbols(self) -> tuple[Atom, ...]:
        return self.batch, self.first, self.count, self.column, self.length

    @property
    def start(self) -> Expr:
        """The number of the block's first row among all."""
        return (ZERO if self.batches == 1 else self.batch.expr * self.rows) + self.first.expr

    def width_of(self, buffer: Buffer) -> Expr | None:
        return buffer.size.divided_exactly(self.batches * self.rows)


@dataclass(frozen=True, eq=False)
class Chain:
    """Its `stages` are nests over one block, and each thread has its own `scratch` buffers."""

    blocks: Blocks
    stages: tuple[Nest, ...]
    scratch: tuple[Buffer, ...]
    wholes: tuple[Nest, ...]  # what each stage was, over all rows
    totals: tuple[Buffer, ...] = ()  # that each block adds to
    parts: int = 0  # of a batch, each with totals of its own, if there are any
