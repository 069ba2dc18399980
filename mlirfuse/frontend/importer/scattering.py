"""Builds a reduction by index. On a CPU, a small and busy destination gets private copies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import Site
from mlirfuse.frontend.importer.terms import Term, computation_type
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.ir.views.nodes import Combiner
from mlirfuse.sizes import Expr, Kind, axes_of, expr, indices_of, indirect, product
from mlirfuse.units import ceil_div

COPIES = 16  # each thread takes some
# Clearing and combining a copy pays if each of its elements gets this many values.
VALUES_PER_ELEMENT = 8
FEWEST_VALUES_FOR_COPIES = 1 << 16  # fewer are not worth a second thread, or another kernel


def accumulation_type(dtype: torch.dtype) -> torch.dtype:
    """Atomics have 32 or 64 bits."""
    wide = computation_type(dtype)
    return torch.int32 if wide.itemsize < 4 else wide


@dataclass(frozen=True)
class Scattering:
    """Where each element of a tensor of `shape` goes. It is skipped where a guard is negative."""

    site: Site
    shape: Shape
    place: Sequence[Expr]
    data: Sequence[Term]
    guards: Sequence[Expr] = ()

    def only_where(self, condition: Term) -> "Scattering":
        flag = condition.where(self.site.term(0, torch.int64), -1).expand(self.shape)
        guard = indirect(len(self.data)).expr
        return replace(self, data=[*self.data, flag], guards=[*self.guards, guard])

    def written(self, destination: Term, values: Term) -> Term:
        combiner = combiners.overwriting(destination.dtype)
        return self._built(destination, values.to(destination.dtype), combiner)

    def reduced(self, kind: str, destination: Term, values: Term) -> Term:
        """In the accumulation type. `kind` is add, mul, max or min."""
        dtype = accumulation_type(destination.dtype)
        destination, values = destination.to(dtype), values.to(dtype).expand(self.shape)
        combiner, count = combiners.plain(kind, dtype), self._copies(destination)
        if count == 1:
            return self._built(destination, values, combiner)
        identity = self.site.term(combiner.identity[0].value, dtype)
        copies = identity.expand((expr(count), *destination.shape))
        spread, values = self._chunked(values, count)
        copies = spread._built(copies, values, combiner)
        total = copies.like(self.site.builder.reduce([copies.tensor], [0], combiner)[0])
        return destination.mapped(lambda t, *both: t.inline(combiner.results, both)[0], total)

    def _built(self, destination: Term, values: Term, combiner: Combiner) -> Term:
        operands = [term.expand(self.shape).tensor for term in (values, *self.data)]
        place = self.place, self.guards
        return destination.like(
            self.site.builder.scatter(operands, destination.tensor, *place, combiner)
        )

    @property
    def _colliding(self) -> list[int]:
        """The dimensions along which values may meet, the longest last."""
        direct = {atom.number for index in self.place for atom in index.of_kind(Kind.AXIS)}
        dims = (dim for dim, extent in enumerate(self.shape) if dim not in direct and extent != 1)
        return sorted(dims, key=lambda dim: self.site.expected(self.shape[dim]))

    def _copies(self, destination: Term) -> int:
        """None are needed if a dimension of the destination's own gives the threads work."""
        size = product(destination.shape).constant
        if self.site.for_gpu or not self._colliding or size is None:
            return 1
        if any(index.of_kind(Kind.AXIS) for index in self.place):
            return 1
        least = max(FEWEST_VALUES_FOR_COPIES, COPIES * size * VALUES_PER_ELEMENT)
        return COPIES if self.site.expected(product(self.shape)) >= least else 1

    def _chunked(self, values: Term, count: int) -> tuple["Scattering", Term]:
        """Each copy gets one stretch of the longest dimension, so that it can have a thread."""
        dim = self._colliding[-1]
        extent, length = self.shape[dim], ceil_div(self.shape[dim], count)
        shape = (expr(count), *self.shape[:dim], length, *self.shape[dim + 1 :])
        copy, *old = indices_of(shape)
        old[dim] += copy * length
        inside = [] if length * count == extent else [extent - 1 - old[dim]]
        moved = dict(zip(axes_of(self.shape), old, strict=True))
        place, guards = ([e.substitute(moved) for e in es] for es in (self.place, self.guards))
        values, *data = (
            t.expand(self.shape).view(shape, old, inside) for t in (values, *self.data)
        )
        return Scattering(self.site, shape, [copy, *place], data, [*guards, *inside]), values
