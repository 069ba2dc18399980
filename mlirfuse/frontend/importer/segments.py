"""Builds a sum by sorted indices, whose bits repeat and whose speed no skew can change.

The values are cut into chunks of equal length, and a segmented scan runs along each. Where a run of
equal indices ends, its sum goes to the destination. A run that goes on into the next chunk leaves
a carry, and the carries are summed in the same way. So an element gets one update from each level.
"""

from collections.abc import Mapping

import torch

from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import Site
from mlirfuse.frontend.importer.scattering import Scattering, accumulation_type
from mlirfuse.frontend.importer.terms import Term
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.sizes import ONE, ZERO, Expr, expr, indices_of, indirect, product
from mlirfuse.units import ceil_div

CHUNK = 32  # values that one thread sums in turn
LONGEST_LAST_CHUNK = 2048  # a block scans so many in less time than another launch takes


def summed_by_runs(
    site: Site, destination: Term, indices: Mapping[int, Term], dim: int, values: Term
) -> Term:
    """`indices` has a vector for each indexed dimension, which runs along `dim` of the values."""
    dtype = accumulation_type(destination.dtype)
    total, values = destination.to(dtype), values.to(dtype)
    while site.expected(values.shape[dim]) > LONGEST_LAST_CHUNK:
        level = _Level(site, total, indices, dim, values, expr(CHUNK))
        indices, values = level.carries()
        total = level.updated()
    return _Level(site, total, indices, dim, values, values.shape[dim]).updated()


class _Level:
    """Its tensors have a dimension of chunks and one within a chunk, in place of `dim`."""

    def __init__(
        self,
        site: Site,
        total: Term,
        indices: Mapping[int, Term],
        dim: int,
        values: Term,
        length: Expr,
    ) -> None:
        self.site, self.total, self.indices, self.dim = site, total, indices, dim
        self.count, self.length = values.shape[dim], length
        self.chunks = ONE if length == self.count else ceil_div(self.count, length)
        self.shape: Shape = (*values.shape[:dim], self.chunks, length, *values.shape[dim + 1 :])
        place = indices_of(self.shape)
        self.chunk, self.others = place[dim], [*place[:dim], *place[dim + 2 :]]
        self.position = self.chunk * length + place[dim + 1]
        source = [*place[:dim], self.position, *place[dim + 2 :]]
        self.values = values.view(self.shape, source, self._guards(self.position))
        self.keys = self._keys(self.position)

    def _guards(self, position: Expr) -> list[Expr]:
        room = self.count - 1 - position
        return [] if ZERO.at_most(room) else [room]

    def _at(self, index: Term, position: Expr) -> Term:
        return index.view(self.shape, [position], self._guards(position))

    def _keys(self, position: Expr) -> Term:
        """They ascend, and past the last value they are larger than any other."""
        extents = [self.total.shape[dim] for dim in self.indices]
        key, *others = (self._at(index, position) for index in self.indices.values())
        for index, extent in zip(others, extents[1:], strict=True):
            key = key * self.site.index(extent) + index
        is_narrow = (product(extents).constant or 1 << 31) < torch.iinfo(torch.int32).max
        key = key.to(torch.int32 if is_narrow else torch.int64)
        for guard in self._guards(position):
            key = (self.site.index(guard, self.shape) >= 0).where(key, torch.iinfo(key.dtype).max)
        return key

    def carries(self) -> tuple[dict[int, Term], Term]:
        """For each chunk: the indices that the next one starts with, and its own sum for those."""
        following = self._keys((self.chunk + 1) * self.length)
        shares = self.keys.eq(following) & following.ne(torch.iinfo(following.dtype).max)
        terms, add = shares.where(self.values, 0), combiners.plain("add", self.values.dtype)
        sums = terms.like(self.site.builder.reduce([terms.tensor], [self.dim + 1], add)[0])
        shape = (self.chunks,)
        start = self.site.index((indices_of(shape)[0] + 1) * self.length, shape).expand(shape)
        start = start.minimum(self.site.index(self.count - 1))
        place = [indirect(0).expr]
        return {d: i.view(shape, place, data=[start]) for d, i in self.indices.items()}, sums

    def updated(self) -> Term:
        operands = [self.values.tensor, self.keys.tensor]
        combiner = combiners.sum_of_last_run(self.values.dtype, self.keys.dtype)
        sums = self.values.like(self.site.builder.scan(operands, self.dim + 1, combiner)[0])
        numbers, others = {dim: n for n, dim in enumerate(self.indices)}, iter(self.others)
        place = [
            indirect(numbers[dim]).expr if dim in numbers else next(others)
            for dim in range(len(self.total.shape))
        ]
        data = [self._at(index, self.position) for index in self.indices.values()]
        ends = self.keys.ne(self._keys(self.position + 1))
        where = Scattering(self.site, self.shape, place, data).only_where(ends)
        return where.reduced("add", self.total, sums)
