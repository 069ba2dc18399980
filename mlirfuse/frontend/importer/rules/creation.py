"""Tensors that are made from nothing.

The importer gives every result its dtype and its shape, and fusion gives it its strides.
"""

from typing import Any

import torch

from mlirfuse.frontend.importer.rules.base import Rules, Site, aten, prims
from mlirfuse.frontend.importer.terms import Term, computation_type
from mlirfuse.sizes import dense_strides, indices_of, offset_of

RULES = Rules()

RULES.of(aten.scalar_tensor)(lambda site, value, **_: site.term(value, site.dtype))
RULES.of(aten.full, aten.full_like, aten.fill)(
    lambda site, _, value, **__: site.term(value, site.dtype)
)
RULES.of(aten.new_full)(lambda site, _, __, value, **___: site.term(value, site.dtype))
RULES.of(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)(
    lambda site, *_, **__: site.term(0, site.dtype)
)
RULES.of(aten.ones, aten.ones_like, aten.new_ones)(lambda site, *_, **__: site.term(1, site.dtype))


@RULES.of(prims.iota)
def iota(site: Site, _: Any = None, *, start: Any, step: Any, **__: Any) -> Term:
    dtype = site.dtype
    if dtype.is_floating_point:  # eager's accumulation type
        dtype = torch.float64 if site.on_cpu and dtype.itemsize >= 4 else computation_type(dtype)
    else:
        dtype = torch.int64
    position = site.index(indices_of(site.shape)[0], site.shape)
    if type(start) is type(step) is int and (start, step) == (0, 1):
        return position.to(dtype)  # left plain, so that fusion can tell that it is the position
    return position.to(dtype) * site.term(step, dtype) + site.term(start, dtype)


@RULES.of(aten.arange)
def arange(site: Site, *bounds: Any, **_: Any) -> Term:
    return iota(site, start=bounds[0] if bounds[1:] else 0, step=bounds[2] if bounds[2:] else 1)


@RULES.of("mlirfuse::uniform")
def uniform(site: Site, seed: Term, _: Any) -> Term:
    position = offset_of(indices_of(site.shape), dense_strides(site.shape))
    return Term(site.builder, site.builder.random(seed.tensor, site.shape, position), torch.float32)
