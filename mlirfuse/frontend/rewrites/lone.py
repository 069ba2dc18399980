"""Leaves an operator to ATen's faster kernel if nothing would fuse with it."""

from collections.abc import Callable

import torch
from torch import fx

from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import LEFT_TO_ATEN, fake, objection
from mlirfuse.frontend.rewrites.aliases import aliases_of, is_view, viewed

# Eager has these from MKL, in 0.4 to 0.8 of our time.
_FASTER_IN_MKL = {
    torch.float32: "erfc erfinv tan",
    torch.float64: "acos asin atan cos erf erfc log10 log2 sin sqrt tan tanh",
}
# Eager's formulas for these are shorter, and take 0.7 to 0.9 of our time.
_SHORTER = {"cpu": "special_i1e", "cuda": "erfinv special_i1e special_ndtri"}
# Below this many elements, a call takes longer than either kernel.
FEWEST_ELEMENTS = 1 << 14


def is_lone(node: fx.Node, fuses: Callable[[fx.Node], bool]) -> bool:
    """Whether it is large, and neither reads nor feeds a node that `fuses`."""
    sources = tensor_inputs(node)
    if max(map(elements, (node, *sources))) < FEWEST_ELEMENTS:
        return False
    readers = (user for alias in aliases_of([node]) for user in alias.users if not is_view(user))
    return not any(map(fuses, (*map(viewed, sources), *readers)))


def leave_lone_functions(graph: fx.Graph) -> None:
    faster = [(device, torch.float32, names) for device, names in _SHORTER.items()]
    if torch.backends.mkl.is_available():
        faster += [("cpu", dtype, names) for dtype, names in _FASTER_IN_MKL.items()]
    for device, dtype, names in faster:
        for function in (getattr(torch.ops.aten, name).default for name in names.split()):
            for node in graph.find_nodes(op="call_function", target=function):
                is_such = (fake(node).device.type, fake(node).dtype) == (device, dtype)
                if is_such and not objection(node) and _is_alone(node):
                    node.meta[LEFT_TO_ATEN] = "ATen's kernel is faster, and nothing fuses with it"


def _is_alone(node: fx.Node) -> bool:
    return is_lone(node, lambda other: objection(other) is None)
