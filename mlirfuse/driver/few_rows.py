"""Gives a graph whose products have dynamic rows a second form, for the calls with few of them.

Thin products fuse with all that surrounds them, and a library's with nothing. So the choice between
the two is one of whole graphs.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace

import sympy
from torch import fx

from mlirfuse.driver.session import Session
from mlirfuse.frontend.importer.rules.table import PRODUCTS
from mlirfuse.frontend.importer.symbols import sympy_of, traced_size
from mlirfuse.frontend.partition.support import fake, is_number, objection, tensors_in
from mlirfuse.frontend.partition.thin import FEW_ROWS, row_limit
from mlirfuse.torch_private import free_symbols, statically_known_true

SMALLEST_DYNAMIC_SIZE = 2


@dataclass(frozen=True)
class FewRows:
    """`module` may run while each of the `limits`' sizes is within it. Empty ones always hold."""

    module: fx.GraphModule
    session: Session
    limits: Mapping[sympy.Expr, int]


def for_few_rows(module: fx.GraphModule, session: Session) -> FewRows | None:
    """None if no product would gain."""
    if session.options.gemm_template is not None:
        return None
    inputs = module.graph.find_nodes(op="placeholder")
    given = free_symbols([fake(n) for n in inputs if is_number(n) or tensors_in(n.meta.get("val"))])
    most_of = {}
    for node in module.graph.nodes:
        if node.target in PRODUCTS and objection(node) is None:
            most = row_limit(node, on_cpu=not session.is_for_gpu(fake(node).device))
            if most and free_symbols(fake(node.args[-2]).shape[-2]) <= given:
                most_of[node.name] = most
    if not most_of:
        return None
    graph, limits = copy.deepcopy(module.graph), dict[sympy.Expr, int]()
    hints = dict(session.user_hints)
    for node in (node for node in graph.nodes if node.name in most_of):
        most, rows = most_of[node.name], fake(node.args[-2]).shape[-2]
        node.meta[FEW_ROWS] = most
        if not statically_known_true(rows <= most):
            limits[sympy_of(rows)] = min(most, limits.get(sympy_of(rows), most))
        if traced_size(rows) > most:
            hints |= dict.fromkeys(free_symbols(rows), SMALLEST_DYNAMIC_SIZE)
    return FewRows(fx.GraphModule(module, graph), replace(session, user_hints=hints), limits)
