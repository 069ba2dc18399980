"""Matrix products, as sums of terms that the CPU's planner runs in register tiles."""

from typing import Any

import torch

from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import Rules, Site, aten
from mlirfuse.frontend.importer.terms import ELEMENT_TYPES, Term
from mlirfuse.ir.views.contraction import OPERAND_TYPES
from mlirfuse.ir.views.nodes import Scalar
from mlirfuse.sizes import indices_of

RULES = Rules()


def _objection(*tensors: torch.Tensor, alpha: Any = 1, beta: Any = 1) -> str | None:
    kinds = {(tensor.device.type, ELEMENT_TYPES[tensor.dtype]) for tensor in tensors}
    if not any(kinds == {("cpu", dtype)} for dtype in OPERAND_TYPES):
        return "only a product of float32 or of bfloat16 on the CPU has a kernel"
    if not isinstance(alpha, (int, float)) or not isinstance(beta, (int, float)):
        return "its alpha or beta is symbolic"
    return None if alpha else "with an alpha of zero, ATen may not read the operands at all"


@RULES.of(aten.mm.default, aten.bmm.default, objection=_objection, reduces=True)
def product(site: Site, left: Term, right: Term) -> Term:
    shape = (*site.shape, left.shape[-1])
    *batch, row, column, depth = indices_of(shape)
    left, right = left.view(shape, [*batch, row, depth]), right.view(shape, [*batch, depth, column])
    terms = left.widened().mapped(
        lambda table, *both: table.add(Scalar("f32", both, "arith.mulf", contracts=True)),
        right.widened(),
    )
    add = combiners.plain("add", terms.dtype)
    return terms.like(site.builder.reduce([terms.tensor], [len(shape) - 1], add)[0])


@RULES.of(aten.addmm.default, aten.baddbmm.default, objection=_objection, reduces=True)
def product_with_addend(
    site: Site, addend: Term, left: Term, right: Term, *, beta: float = 1, alpha: float = 1
) -> Term:
    def scaled(term: Term, factor: float) -> Term:
        return term if factor == 1 else term * factor

    total = scaled(product(site, left, right), alpha)
    return total + scaled(addend.expand(site.shape).widened(), beta) if beta else total
