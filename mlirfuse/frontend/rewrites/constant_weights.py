"""Has the CPU's matmul template read a module's weights from a copy that is already packed.

The product becomes a batch of narrow ones, one for each panel of the copy.
"""

import functools
from collections.abc import Callable

import torch
from torch import fx

from mlirfuse import packed_weights
from mlirfuse.frontend.decompositions.definitions import define
from mlirfuse.frontend.importer.rules.base import aten
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.reduced_products import feeds_reduction
from mlirfuse.frontend.partition.support import PACKED, fake, objection, pinned
from mlirfuse.frontend.partition.thin import FEWEST_WEIGHTS
from mlirfuse.frontend.rewrites.aliases import aliases_of, is_view, viewed
from mlirfuse.frontend.rewrites.building import call_for
from mlirfuse.schedule.products.cpu import panel_widths
from mlirfuse.schedule.products.thin import MOST_ROWS
from mlirfuse.targets import CpuTarget
from mlirfuse.torch_private import TracingContext

# With more rows, packing is under a twentieth of the product's time.
MOST_PACKED_ROWS = 512


@functools.cache
def _packed() -> Callable[..., torch.Tensor]:
    schema = "packed(Tensor weights, int width) -> Tensor"
    return define(schema, packed_weights.packed, packed_weights.in_panels)


def read_packed_weights(graph: fx.Graph, target: CpuTarget) -> None:
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    static = set(getattr(metadata, "static_input_indices", None) or ())
    for number, weights in enumerate(graph.find_nodes(op="placeholder")):
        users = (user for alias in aliases_of([weights]) for user in alias.users)
        readers = sorted({user for user in users if not is_view(user)})
        # Any other reader might ask for a writable address, which counts as a change.
        if number in static and all(_width(node, weights, target) for node in readers):
            for product in readers:
                _read_panels(product, _width(product, weights, target))


def _width(product: fx.Node, weights: fx.Node, target: CpuTarget) -> int:
    """Of its panels. Zero if it gains nothing by them."""
    if product.target not in (aten.mm.default, aten.addmm.default) or product.kwargs:
        return 0
    *others, right = product.args
    value, rows = fake(right), traced_size(fake(product).shape[0])
    if viewed(right) is not weights or weights in map(viewed, others) or objection(product):
        return 0
    is_static = all(type(number) is int for number in (*value.shape, *value.stride()))
    is_plain = value.is_cpu and value.dtype == fake(weights).dtype == torch.float32
    if not is_static or not is_plain or value.numel() < FEWEST_WEIGHTS:
        return 0
    if not MOST_ROWS < rows <= MOST_PACKED_ROWS or feeds_reduction(product):
        return 0  # a thin product packs nothing, and a chain needs whole rows
    return next((width for width in panel_widths(target) if value.shape[1] % width == 0), 0)


def _read_panels(product: fx.Node, width: int) -> None:
    call = functools.partial(call_for, product)
    *addend, left, right = product.args
    columns = fake(right).shape[1]
    panels = call(pinned, call(_packed(), right, width))  # no temporary that an early product frees
    repeated = call(aten.expand.default, left, [columns // width, -1, -1])
    by_panel = call(aten.bmm.default, repeated, panels)
    by_panel.meta[PACKED] = True
    by_row = call(aten.permute.default, by_panel, [1, 0, 2])
    dense = call(aten.clone.default, by_row, memory_format=torch.contiguous_format)
    result = call(aten.view.default, dense, [-1, columns])
    product.replace_all_uses_with(call(aten.add.Tensor, result, *addend) if addend else result)
    product.graph.erase_node(product)
