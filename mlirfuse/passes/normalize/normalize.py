"""Brings linalg that other tools wrote into the form that the other passes read."""

from dataclasses import dataclass

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.functions import DESTINATION, FOREIGN, STRIDES, Function, functions_in
from mlirfuse.ir.views.host import HOST
from mlirfuse.ir.views.kernel import AXES
from mlirfuse.ir.views.program import Program
from mlirfuse.passes.manager.base import Pass
from mlirfuse.passes.normalize.functions import rewrite_function


@dataclass(frozen=True)
class Normalize(Pass):
    """Rewrite any linalg on tensors as elementwise generics, `linalg.reduce` and `fuse.view`.

    Each reduction gets a pure combiner and starts from its identity. Dynamic dimensions get
    symbols, one for all that ops force to be equal. Kernels, host functions and functions that
    already have this form are left alone.
    """

    name = "fuse-normalize"

    def run(self, module: ir.Module) -> None:
        for function in _on_tensors(module):
            if _is_foreign(function) or not (_has_fuse_ops(function) or _is_readable(function)):
                rewrite_function(function)


def normalize_foreign(module: ir.Module) -> None:
    """For passes that need the normal form. It costs next to nothing on the importer's output."""
    for function in filter(_is_foreign, _on_tensors(module)):
        rewrite_function(function)


def _on_tensors(module: ir.Module) -> list[Function]:
    def wanted(function: Function) -> bool:
        attributes, signature = (
            function.op.attributes,
            function.op.attributes["function_type"].value,
        )
        kinds = (ir.RankedTensorType, ir.UnrankedTensorType, ir.MemRefType)
        shaped = any(isinstance(kind, kinds) for kind in (*signature.inputs, *signature.results))
        return shaped and AXES not in attributes and HOST not in attributes

    return list(filter(wanted, functions_in(module)))


def _is_foreign(function: Function) -> bool:
    """Our own functions give each result a layout, and their combiners are taken on trust."""
    results = [attributes for _, attributes in function.results]
    laid_out = results and all(STRIDES in a or DESTINATION in a for a in results)
    return FOREIGN in function.op.attributes or not (laid_out or _has_fuse_ops(function))


def _has_fuse_ops(function: Function) -> bool:
    return any(op.operation.name.startswith("fuse.") for op in function.block.operations)


def _is_readable(function: Function) -> bool:
    try:
        Program(function)
    except LocatedError:
        return False
    return True
