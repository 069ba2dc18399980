"""Undoes the narrowing that tracing gives a divisor which changes between calls."""

import torch
from torch import fx

aten, prims = torch.ops.aten, torch.ops.prims


def keep_divisors_wide(graph: fx.Graph) -> None:
    """On CUDA, eager inverts such a number before it rounds it to f32."""
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        dividend, narrowed = node.args
        if getattr(narrowed, "target", None) is not prims.convert_element_type.default:
            continue
        x, number = getattr(dividend, "meta", {}).get("val"), narrowed.args[0].meta["val"]
        sets_dtype = isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim()
        if sets_dtype and number.is_cpu and number.dtype == torch.float64 and not number.dim():
            node.update_arg(1, narrowed.args[0])
