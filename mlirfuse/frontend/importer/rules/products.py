"""Matrix products, as sums of terms."""

from typing import Any

import torch

from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import THIN, Rules, Site, aten
from mlirfuse.frontend.importer.terms import Term, computation_type
from mlirfuse.ir.views.nodes import Scalar
from mlirfuse.sizes import indices_of

RULES = Rules()


def _objection(*tensors: torch.Tensor, alpha: Any = 1, beta: Any = 1) -> str | None:
    kinds = {(tensor.device, tensor.dtype) for tensor in tensors}
    if (
        len(kinds) > 1
        or computation_type(tensors[0].dtype) != torch.float32
        or tensors[0].itemsize < 2
    ):
        return "only a product of float32 or of one half type has a kernel"
    if not isinstance(alpha, (int, float)) or not isinstance(beta, (int, float)):
        return "its alpha or beta is symbolic"
    return None if alpha else "with an alpha of zero, ATen may not read the operands at all"


@RULES.of(aten.mm.default, aten.bmm.default, aten.mv.default, objection=_objection, reduces=True)
def product(site: Site, left: Term, right: Term) -> Term:
    shape = (*site.shape, left.shape[-1])
    *kept, depth = indices_of(shape)
    *batch, row = kept[: len(left.shape) - 1]
    columns = kept[len(left.shape) - 1 :]  # a vector has none
    left, right = (
        left.view(shape, [*batch, row, depth]),
        right.view(shape, [*batch, depth, *columns]),
    )
    terms = left.widened().mapped(
        lambda table, *both: table.add(Scalar("f32", both, "arith.mulf", contracts=True)),
        right.widened(),
    )
    add = combiners.fused_sum() if THIN in site.marks else combiners.plain("add", terms.dtype)
    return terms.like(site.builder.reduce([terms.tensor], [len(shape) - 1], add)[0])


@RULES.of(aten.addmm.default, aten.baddbmm.default, objection=_objection, reduces=True)
def product_with_addend(
    site: Site, addend: Term, left: Term, right: Term, *, beta: float = 1, alpha: float = 1
) -> Term:
    def scaled(term: Term, factor: float) -> Term:
        return term if factor == 1 else term * factor

    total = scaled(product(site, left, right), alpha)
    return total + scaled(addend.expand(site.shape).widened(), beta) if beta else total
