"""Gives results the strides that eager gives them, where tracing would choose others.

The copies that this adds fuse with the work around them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mlirfuse.torch_private import (
    compute_elementwise_output_logical_to_physical_perm,
    is_contiguous_or_false,
    statically_known_true,
    suggest_memory_format,
    sym_eq,
)

aten = torch.ops.aten

Decomposition = Callable[..., Any]


def memory_order(*operands: torch.Tensor) -> list[int]:
    """The result's dimensions, outermost first. The operands have one shape."""
    order = compute_elementwise_output_logical_to_physical_perm(*operands)
    return list(order[0] if isinstance(order, tuple) else order)


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Dense, with its dimensions in that order in memory."""
    return unpermuted(tensor.permute(order).contiguous(), order)


def unpermuted(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return x.permute([order.index(dim) for dim in range(x.dim())])


def _leave_no_choice(arguments: Sequence[Any]) -> bool:
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]

    def is_like_first(x: torch.Tensor) -> bool:
        same_rank = x.dim() == tensors[0].dim()
        return same_rank and statically_known_true(sym_eq(x.stride(), tensors[0].stride()))

    return all(map(is_contiguous_or_false, tensors)) or all(map(is_like_first, tensors))


def _as_pointwise(
    operator: Callable[..., Any], decomposition: Decomposition | None
) -> Decomposition:
    """Tracing follows some inner step of these, where eager follows the operands."""

    def decomposed(*arguments: Any, **keywords: Any) -> Any:
        if _leave_no_choice(arguments):
            return decomposition(*arguments, **keywords) if decomposition else NotImplemented
        tensors = {n: x for n, x in enumerate(arguments) if isinstance(x, torch.Tensor) and x.dim()}
        operands = torch.broadcast_tensors(*tensors.values())
        order, in_order = memory_order(*operands), list(arguments)
        for number, x in zip(tensors, operands, strict=True):
            in_order[number] = x.permute(order).clone(memory_format=torch.contiguous_format)
        return unpermuted(operator(*in_order, **keywords), order).clone()

    return decomposed


def _like_input(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    order = memory_order(x)
    return in_order(result, order).clone()


def _in_input_format(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Channels last if the input is, and otherwise contiguous."""
    return result.contiguous(memory_format=suggest_memory_format(x))


def _contiguous(result: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return result.contiguous()


def _in_format_on_cpu(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """For pads and the shuffles of pixels, which are a contiguous copy on CUDA."""
    return _in_input_format(result, x) if x.is_cpu else result.contiguous()


def _in_format_on_cuda(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return _in_input_format(result, x) if x.is_cuda else result


def _rearranged(
    decomposition: Decomposition, layout: Callable[..., torch.Tensor], *, cpu_only: bool, of: int
) -> Decomposition:
    """With `layout` applied to its first result and argument number `of`, unless it reduces."""

    def decomposed(*arguments: Any, **keywords: Any) -> Any:
        results, x = decomposition(*arguments, **keywords), arguments[of]
        if results is NotImplemented or (cpu_only and not x.is_cpu):
            return results
        first, *others = results if isinstance(results, tuple) else (results,)
        if first is None or not first.dim() or all(map(is_contiguous_or_false, (first, x))):
            return results
        return (layout(first, x), *others) if others else layout(first, x)

    return decomposed


def _power_of_number(base: Any, x: torch.Tensor) -> Any:
    return NotImplemented if is_contiguous_or_false(x) else aten.pow.Scalar(base, x.contiguous())


def _with_contiguous_powers(ldexp: Decomposition) -> Decomposition:
    """Eager multiplies by `2 ** exponent`, unless the exponent is an integer."""
    return lambda x, n: ldexp(x, n.contiguous() if n.is_floating_point() else n)


def with_eager_layouts(table: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    """The entries to add to `table`, or to replace in it."""
    pointwise = (
        aten.clamp.Tensor,
        aten.copysign.Tensor,
        aten.div.Tensor_mode,
        aten.elu_backward.default,
        aten.floor_divide.default,
        aten.hardshrink_backward.default,
        aten.hardsigmoid_backward.default,
        aten.hardswish_backward.default,
        aten.hardtanh_backward.default,
        aten.heaviside.default,
        aten.logaddexp.default,
        aten.logaddexp2.default,
        aten.logit_backward.default,
        aten.softplus_backward.default,
        aten.softshrink_backward.default,
        aten.special_xlog1py.default,
        aten.xlogy.Tensor,
    )
    batch_norms = (
        aten.native_batch_norm.default,
        aten._native_batch_norm_legit.no_stats,
        aten._native_batch_norm_legit_functional.default,
        aten._native_batch_norm_legit_no_training.default,
        aten._batch_norm_with_update_functional.default,
        aten._batch_norm_no_update.default,
    )
    # These take the gradient first, and follow the operand after it.
    of_norms = (
        aten.native_batch_norm_backward.default,
        aten.batch_norm_backward.default,
        aten.native_group_norm_backward.default,
    )
    gradients = aten.binary_cross_entropy_backward.default, *of_norms
    anywhere = {
        aten.binary_cross_entropy.default: _like_input,
        aten.binary_cross_entropy_backward.default: _like_input,
        aten.glu_backward.default: _contiguous,
        aten.huber_loss_backward.default: _contiguous,
        aten.mse_loss_backward.default: _contiguous,
        aten.smooth_l1_loss_backward.default: _contiguous,
        aten.native_layer_norm_backward.default: _contiguous,
        aten.nll_loss2d_forward.default: _contiguous,
        aten.native_dropout_backward.default: _in_format_on_cuda,
        **dict.fromkeys(of_norms[:2], _in_input_format),
        aten.pixel_shuffle.default: _in_format_on_cpu,
        aten.pixel_unshuffle.default: _in_format_on_cpu,
        aten.reflection_pad2d.default: _in_format_on_cpu,
        aten.reflection_pad3d.default: _in_format_on_cpu,
        aten.replication_pad2d.default: _in_format_on_cpu,
        aten.replication_pad3d.default: _in_format_on_cpu,
    }
    on_cpu = {
        aten.log_sigmoid_forward.default: _contiguous,
        **dict.fromkeys((aten.roll.default, aten.channel_shuffle.default), _in_input_format),
        **dict.fromkeys((*batch_norms, of_norms[2]), _in_input_format),
    }
    return {
        aten.pow.Scalar: _power_of_number,
        aten.ldexp.Tensor: _with_contiguous_powers(table[aten.ldexp.Tensor]),
        **{op: _as_pointwise(op, table.get(op)) for op in pointwise},
        **{
            op: _rearranged(table[op], layout, cpu_only=op in on_cpu, of=int(op in gradients))
            for op, layout in (anywhere | on_cpu).items()
            if op in table
        },
    }
