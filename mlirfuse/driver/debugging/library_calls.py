"""Describes an ATen call for a report: its operands, its traffic and a way to time it."""

import functools
import linecache
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from mlirfuse.driver.session import Session
from mlirfuse.driver.variants.trials import against_floor, random_state_restored
from mlirfuse.frontend.dynamo.sources import user_line
from mlirfuse.frontend.importer.symbols import SymbolTable, sympy_of
from mlirfuse.frontend.partition.support import DEVICE_TYPES, NUMBERS, fake, is_opaque, mutates
from mlirfuse.frontend.stand_ins import operator_on_target
from mlirfuse.records import Fallback, Timing
from mlirfuse.runtime.device import Device
from mlirfuse.torch_private import OpOverload, dtype_abbrs, tree_leaves, tree_map_only

aten = torch.ops.aten

# These read of their first operand only what their result holds.
_GATHERS = aten.embedding, aten.gather, aten.index, aten.index_select, aten.take
_COPIES = (
    aten._to_copy,
    aten.as_strided_scatter,
    aten.cat,
    aten.clone,
    aten.copy,
    aten.copy_,
    aten.diagonal_scatter,
    aten.select_scatter,
    aten.slice_scatter,
)
_OPERATIONS = flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        aten._scaled_dot_product_flash_attention
    ],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        aten._scaled_dot_product_flash_attention_backward
    ],
}


@dataclass(frozen=True)
class _Operand:
    """A tensor at the sizes that were traced."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    place: torch.device

    def __str__(self) -> str:
        is_transposed = len(self.shape) > 1 and self.strides[-2] == 1 < self.strides[-1]
        return f"{dtype_abbrs.get(self.dtype, self.dtype)}{list(self.shape)}{'.T' * is_transposed}"

    @property
    def bytes(self) -> int:
        extents = (n for n, stride in zip(self.shape, self.strides, strict=True) if stride or not n)
        return math.prod(extents) * self.dtype.itemsize

    def made_up(self) -> torch.Tensor:
        """Integers are zeros, which are valid as indices."""
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.place)
        memory = tensor.new_empty(0).set_(tensor.untyped_storage())
        memory.fill_(0.5 if self.dtype.is_floating_point or self.dtype.is_complex else 0)
        return tensor


class _UnknownSizeError(Exception):
    """It depends on data, or the tensor is not strided."""


def described(node: fx.Node, reason: str, session: Session, shape_env: Any) -> Fallback:
    file, line = user_line(node)
    packet = getattr(node.target, "overloadpacket", None)
    call = Fallback(operator_on_target(node), reason, node.name, only_copies=packet in _COPIES)
    if file is not None:
        call = replace(call, lines=((file, line),), code=(linecache.getline(file, line).strip(),))
    symbols = SymbolTable(shape_env, session.user_hints)
    try:
        arguments, keywords = _at_hints(fake((node.args, dict(node.kwargs))), symbols)
        operands = _operands((arguments, keywords))
        call = replace(call, shapes=", ".join(map(str, operands)))
        results = _at_hints(node.meta["val"], symbols)
    except _UnknownSizeError:
        return call
    call = replace(call, bytes_moved=_traffic(node, operands, _operands(results)))
    if packet in _OPERATIONS and not is_opaque(node):
        given, named, made = tree_map_only(_Operand, _shape, (arguments, keywords, results))
        try:
            call = replace(call, operations=_OPERATIONS[packet](*given, out_val=made, **named))
        except AssertionError:  # at the user's hints, the operands do not fit each other
            return call
    place = _operands(results)[0].place
    # A custom operator or a collective may do anything, so it is not run on made-up data.
    is_atens = isinstance(node.target, OpOverload) and not is_opaque(node)
    if not (session.profiles and is_atens and place.type in DEVICE_TYPES):
        return call
    device = session.device_for(place)
    measure = functools.partial(_timed, device, call, node.target, arguments, keywords)
    return replace(call, measure=measure if device.runs_kernels else None)


def _at_hints(values: Any, symbols: SymbolTable) -> Any:
    def number(value: Any) -> Any:
        if isinstance(value, (int, float)):
            return value
        size = sympy_of(value)
        hints = {symbol: symbols.hint(symbol) for symbol in size.free_symbols}
        if None in hints.values():
            raise _UnknownSizeError
        try:
            return value.node.pytype(size.subs(hints))
        except (ZeroDivisionError, TypeError):  # the user's hint is a size that cannot be
            raise _UnknownSizeError from None

    def operand(tensor: torch.Tensor) -> _Operand:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise _UnknownSizeError
        shape, strides = (tuple(map(number, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return _Operand(shape, strides, tensor.dtype, tensor.device)

    return tree_map_only(torch.Tensor, operand, tree_map_only(NUMBERS, number, values))


def _shape(operand: _Operand) -> torch.Size:
    return torch.Size(operand.shape)


def _operands(values: Any) -> list[_Operand]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, _Operand)]


def _traffic(node: fx.Node, operands: Sequence[_Operand], results: Sequence[_Operand]) -> int:
    read, written = [x.bytes for x in operands], sum(x.bytes for x in results)
    if getattr(node.target, "overloadpacket", None) in _GATHERS:
        read[0] = min(read[0], written)
    elif mutates(node) and any(x.dtype == torch.int64 for x in operands[1:]):  # a scatter
        read[0], written = 0, min(written, max(read[1:]))
    elif node.target is aten.copy_.default:
        read[0] = 0
    return sum(read) + written


def _timed(
    device: Device, call: Fallback, operator: Any, arguments: Any, keywords: Any
) -> Timing | None:
    """None if the operator refuses made-up data, as a solver or an integer division may."""
    tensors = tree_map_only(_Operand, _Operand.made_up, (arguments, keywords))
    run = functools.partial(operator, *tensors[0], **tensors[1])
    dtype = _operands(arguments)[0].dtype if call.operations else torch.float32
    try:
        with random_state_restored():
            return against_floor(device, run, call.bytes_moved, call.operations, dtype)
    except (RuntimeError, IndexError):
        return None
