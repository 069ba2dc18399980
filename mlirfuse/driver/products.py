"""Decides whether a product gets a kernel of ours or stays a library call."""

import functools
import logging
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.driver.regions import RegionCompiler
from mlirfuse.driver.variants.binaries import describe
from mlirfuse.driver.variants.trials import median_seconds
from mlirfuse.frontend.importer.rules.base import THIN
from mlirfuse.frontend.importer.rules.table import PRODUCTS
from mlirfuse.frontend.importer.symbols import SymbolTable
from mlirfuse.frontend.importer.terms import ELEMENT_TYPES
from mlirfuse.frontend.partition.nested_products import scores_of
from mlirfuse.frontend.partition.partitioner import Region, tensor_inputs
from mlirfuse.frontend.partition.prologues import epilogues_before, prologue_of
from mlirfuse.frontend.partition.reduced_products import continues_chain, feeds_reduction
from mlirfuse.frontend.partition.support import (
    FUSED_OPERANDS,
    NESTED,
    PACKED,
    STORED_SOURCES,
    objection,
)
from mlirfuse.frontend.partition.template import beats_library
from mlirfuse.frontend.partition.thin import computed_operands, thin_objection
from mlirfuse.ir.views.contraction import OPERAND_TYPES
from mlirfuse.sizes import evaluated
from mlirfuse.targets import CpuTarget
from mlirfuse.torch_private import unset_fake_temporarily

log = logging.getLogger(__name__)

# ATen must beat our kernel by this factor, so that noise doesn't unseat it.
MARGIN = 1.02
_timings: dict[str, tuple[float, ...]] = {}


def why_library(regions: RegionCompiler, node: fx.Node) -> str | None:
    """None if the node, which has a rule, is to be ours."""
    if node.target not in PRODUCTS:
        return None
    options = regions.session.options
    device = regions.session.device_for(node.meta["val"].device)
    on_cpu = isinstance(device.target, CpuTarget)
    if options.gemm_template is False:
        return "gemm_template=False leaves every product to the library"
    if not on_cpu and (NESTED in node.meta or _nest(node)):
        node.meta |= {FUSED_OPERANDS: node.args, STORED_SOURCES: epilogues_before(node)}
        return None
    if PACKED in node.meta:
        return None
    if NESTED in node.meta:  # a chain that trains
        node.meta[FUSED_OPERANDS] = tuple(a for a in node.args if a.meta.get(NESTED))
        return None
    if not options.gemm_template:
        if (reason := thin_objection(node, on_cpu=on_cpu)) is None:
            node.meta |= {THIN: True, FUSED_OPERANDS: computed_operands(node)}
            if not on_cpu and (prologue := prologue_of(node)):
                node.meta[FUSED_OPERANDS] += prologue[:1]
                node.meta[STORED_SOURCES] = prologue[1:]
            return None
        if on_cpu and ((continues := continues_chain(node)) or feeds_reduction(node)):
            node.meta[FUSED_OPERANDS] = node.args[: -1 if continues else -2]
            return None
        if not options.autotune:
            is_ours = isinstance(device.target, CpuTarget) and beats_library(node, device.target)
            return None if is_ours else reason
    if not on_cpu:
        return "on a GPU such a product is a library call"
    if ELEMENT_TYPES[node.meta["val"].dtype] not in OPERAND_TYPES or node.meta["val"].dim() < 2:
        return "the matmul template is for matrices of float32 or bfloat16"
    if options.gemm_template:
        return None
    symbols = SymbolTable(regions.shape_env, regions.session.user_hints)
    fakes = [source.meta["val"] for source in tensor_inputs(node)]
    traced = [(symbols.shape(fake), symbols.strides(fake)) for fake in fakes]
    hints = [symbol.expected for symbol in symbols.symbols()]
    if any(symbol.hint is None for symbol in symbols.symbols()):
        return "its sizes have no hint at which to time it"
    layouts = [(evaluated(shape, hints), evaluated(strides, hints)) for shape, strides in traced]
    has_epilogue = any(objection(user) is None for user in node.users)
    situation = str(node.target), layouts, fakes[0].dtype, has_epilogue, torch.get_num_threads()
    cache = DiskCache.default()
    key = cache.key("product", repr(situation), describe(device.target))
    if key not in _timings:
        if (stored := cache.get(key)) is None:
            seconds = _seconds(regions, node, symbols, layouts, has_epilogue=has_epilogue)
            cache.put(key, stored := " ".join(map(repr, seconds)).encode())
        _timings[key] = tuple(map(float, stored.split()))
    ours, atens = _timings[key]
    reason = f"the template took {ours * 1e6:.0f} us and ATen {atens * 1e6:.0f} us"
    log.debug("%s at %s: %s", node.target, [shape for shape, _ in layouts], reason)
    return reason if ours > atens * MARGIN else None


def _nest(product: fx.Node) -> bool:
    """Mark it and its readers, if it should be nested."""
    if (scores := scores_of(product)) is None:
        return False
    for node in (*scores.wide, *scores.products):
        node.meta[NESTED] = node in scores.wide and not scores.is_stored
    return True


@unset_fake_temporarily()
def _seconds(
    regions: RegionCompiler,
    node: fx.Node,
    symbols: SymbolTable,
    layouts: Any,
    *,
    has_epilogue: bool,
) -> list[float]:
    """Of our kernel and of ATen's, after which an epilogue would take another pass."""
    session = replace(regions.session, options=replace(regions.session.options, check=False))
    region = Region((node,), tuple(tensor_inputs(node)), (node,), ())
    if (ours := RegionCompiler(session, regions.shape_env, None).compile(region)) is None:
        return [float("inf"), 0]
    value = node.meta["val"]
    tensors = [torch.empty_strided(*layout, dtype=value.dtype, device="cpu") for layout in layouts]
    for tensor in tensors:
        tensor.new_empty(0).set_(tensor.untyped_storage()).fill_(1)
    arguments = fx.node.map_arg(node.args, dict(zip(region.inputs, tensors, strict=True)).get)

    def atens() -> torch.Tensor:
        result: torch.Tensor = node.target(*arguments, **node.kwargs)
        return result.neg_() if has_epilogue else result

    run = functools.partial(ours.run, *map(symbols.hint, ours.sizes), *tensors)
    return median_seconds(session.device_for(value.device), [run, atens])
