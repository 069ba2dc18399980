"""What planning knows of a kernel: its shape in symbols, and the same at particular sizes."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlirfuse.sizes import ZERO, Atom, Expr, Kind, axes_of, dense_strides, expr, offset_of
from mlirfuse.tiling import SMALL_STRIDES
from mlirfuse.units import LARGEST_32_BIT_INDEX


@dataclass(frozen=True)
class AccessFacts:
    """A load, a store, or with no buffer, a stream of random numbers."""

    buffer: int | None
    itemsize: int
    offset: Expr
    writes: bool
    gathered: frozenset[int]  # the axes along which an index from memory changes
    conditional: bool  # has guards, or an index from memory
    sweeps: int = 1  # how many sweeps use it
    online_sweeps: int = 1  # the same after fuse-online, which may be more
    span: Expr = ZERO  # the elements of its buffer


class Strides(NamedTuple):
    """Of a product's operand. `width` is along the left one's rows, or the right one's columns."""

    width: Expr
    depth: Expr


@dataclass(frozen=True)
class ProductFacts:
    """Of a kernel that sums the products of two matrices. `rows` and `columns` are axes."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    left: Strides
    right: Strides
    left_dtype: str
    is_matmul: bool  # the program asked for a product, and not for a sum of rounded terms
    panel: int = 0  # the static columns of a right operand that is dense f32, line after line


@dataclass(frozen=True)
class MatrixFacts:
    """Of a kernel whose products can run on tensor cores. `rows` and `columns` are axes."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    inner: int  # products along the depth, each with a staged operand
    outer: int  # sums of products along the sweep
    staged_outer: int
    twins: int  # those of the staged ones that an inner product has too
    statistics: int  # the other values that a row accumulates
    computed: int = 0  # right operands that a block computes first, into shared memory
    prologue: int = 0  # the values of the reductions that those wait for
    vector_bytes: int = 0  # what all rows share of each element of the sweep, beside the operands


@dataclass(frozen=True)
class KernelFacts:
    axes: tuple[Atom, ...]
    parallel_rank: int
    accesses: tuple[AccessFacts, ...]
    index_values: tuple[Expr, ...]  # everything that index arithmetic has to hold
    sweeps: int = 1
    online_sweeps: int = 1  # the sweeps that are left after fuse-online
    reductions: int = 1
    state_bytes: int = 4  # of the largest set of accumulators that one sweep may carry
    picks_indices: bool = False  # a reduction carries an index beside its value
    computes_indices: bool = False  # a load's index follows from the last axis, and from no data
    scans: int = 0
    costly_scans: bool = False  # one combines with an op such as exp
    nested_scans: bool = False  # one scan needs another's values
    sorts: int = 0
    column_partials: int = 0  # reductions across rows with a result for each column
    partials: int = 0  # all reductions across rows
    costly_ops: int = 0  # such as exp: a long chain of dependent instructions
    costly_repeats: int = 0  # values that a later sweep would compute a second time
    ops: int = 0
    widest: int = 4  # the bytes of the widest value that is computed for each element
    colliding: tuple[int, ...] = ()  # the axes along which a scatter's points may meet
    accumulates: bool = False  # a scatter combines with what is there
    adds_floats: bool = False  # and does so by a sum in f32
    is_thin: bool = False  # a product that was imported to run as a plain reduction
    product: ProductFacts | None = None
    why_no_product: str = ""
    nested_rank: int = 0
    matrices: MatrixFacts | None = None
    why_no_matrices: str = ""

    @property
    def has_online_form(self) -> bool:
        return self.online_sweeps < self.sweeps

    def at(self, symbols: Sequence[int], misaligned: Container[int] = ()) -> "Sizes":
        """`misaligned` are the buffers whose address is no multiple of 16."""
        accesses = tuple(self._pattern(access, symbols, misaligned) for access in self.accesses)
        largest = max((value.magnitude(symbols) for value in self.index_values), default=0)
        extents = tuple(atom.bound.evaluate(symbols) for atom in self.axes)
        # Nothing counts the points of a product: its loops have rows, columns and a sweep.
        loops = (extents[: self.parallel_rank], extents[self.parallel_rank :])
        counted = max(map(math.prod, loops if self.matrices else [extents]))
        narrow = max(largest, 2 * counted) <= LARGEST_32_BIT_INDEX
        return Sizes(self, extents, accesses, 32 if narrow else 64)

    def _pattern(
        self, access: AccessFacts, symbols: Sequence[int], misaligned: Container[int]
    ) -> "AccessPattern":
        offset, gathered = access.offset, access.gathered
        steps = (None if axis.number in gathered else offset.stride(axis) for axis in self.axes)
        strides = tuple(None if step is None else step.evaluate(symbols) for step in steps)
        linear = {atom for atom in self.axes if strides[atom.number] is not None}
        start, jumps = 0, []
        for monomial, factor in offset.terms:
            scale = factor * math.prod(symbols[a.number] for a in monomial if a.kind is Kind.SYMBOL)
            if all(atom.kind is Kind.SYMBOL for atom in monomial):
                start += scale
            elif linear.isdisjoint(monomial):
                jumps.append(scale)
        is_aligned = access.buffer not in misaligned
        return AccessPattern(
            access, strides, start, math.gcd(*jumps), is_aligned, access.span.evaluate(symbols)
        )


@dataclass(frozen=True)
class AccessPattern:
    """An access at particular sizes: `start`, each axis's stride, and any multiple of `jump`."""

    facts: AccessFacts
    strides: tuple[int | None, ...]  # None where the step varies
    start: int
    jump: int
    base_aligned: bool
    span: int = 0

    @property
    def is_full(self) -> bool:
        """Whether each point of the kernel touches an element of its own."""
        return self.facts.buffer is not None and 0 not in self.strides

    def runs_along(self, axis: int) -> bool:
        """Whether its memory does: without gaps, or else with small ones."""
        return self.strides[axis] in ((1,) if 1 in self.strides else SMALL_STRIDES)


@dataclass(frozen=True)
class Sizes:
    facts: KernelFacts
    extents: tuple[int, ...]
    patterns: tuple[AccessPattern, ...]
    index_bits: int

    @property
    def parallel(self) -> tuple[int, ...]:
        return tuple(range(self.facts.parallel_rank))

    @property
    def reduced(self) -> tuple[int, ...]:
        return tuple(range(self.facts.parallel_rank, len(self.extents) - self.facts.nested_rank))

    @property
    def points(self) -> int:
        return math.prod(self.extents)

    def count(self, axes: Sequence[int]) -> int:
        return math.prod(self.extents[number] for number in axes)

    def traffic(self, pattern: AccessPattern) -> int:
        moving = [number for number, stride in enumerate(pattern.strides) if stride != 0]
        return self.count(moving) * pattern.facts.itemsize

    @property
    def streams(self) -> list[AccessPattern]:
        """The accesses that make up the kernel's traffic."""
        largest = max(self.traffic(pattern) // pattern.facts.itemsize for pattern in self.patterns)
        return [w for w in self.patterns if 4 * self.traffic(w) >= largest * w.facts.itemsize]

    @property
    def bytes_read_per_point(self) -> int:
        return sum(w.facts.itemsize for w in self.patterns if w.is_full and not w.facts.writes)

    def contiguous_traffic(self, number: int) -> int:
        return sum(self.traffic(w) for w in self.patterns if w.runs_along(number))

    def _is_strided(self, number: int) -> bool:
        inner = (pattern for pattern in self.patterns if pattern.strides[self.reduced[-1]] != 0)
        return any(pattern.strides[number] not in (0, 1) for pattern in inner)

    @property
    def rows_are_contiguous(self) -> bool:
        """Whether memory runs along the reduced axes rather than across them."""
        if not self.parallel or self.facts.partials:
            return True
        across, along = self.parallel[-1], self.reduced[-1]
        if all(pattern.strides[along] == 0 for pattern in self.patterns):
            return True
        if self._is_strided(across) and not self._is_strided(along):
            return True  # as in a[:, None] * b: small operands, but loaded at every point
        return self.contiguous_traffic(along) >= self.contiguous_traffic(across)

    @property
    def crossing_axis(self) -> int | None:
        """An axis other than the last along which a large operand is contiguous."""
        reads = (pattern.strides for pattern in self.streams if not pattern.facts.writes)
        return next((s.index(1) for s in reads if 1 in s[:-1] and s[-1] not in (0, 1)), None)


def plain_reduction(extents: Sequence[int], dimensions: Sequence[int]) -> Sizes:
    """A lone reduction of a dense f32 tensor."""
    order = [d for d in range(len(extents)) if d not in dimensions] + list(dimensions)
    axes, rank = tuple(axes_of([expr(extents[d]) for d in order])), len(order) - len(dimensions)
    strides = dense_strides([expr(extent) for extent in extents])
    offset = offset_of([atom.expr for atom in axes], [strides[d] for d in order])
    load = AccessFacts(0, 4, offset, writes=False, gathered=frozenset(), conditional=False)
    return KernelFacts(axes, rank, (load,), (offset,)).at([])
