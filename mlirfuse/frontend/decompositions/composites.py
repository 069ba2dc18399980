"""The functions that are replaced in Dynamo's graph, since tracing would hide their structure."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from mlirfuse.frontend.decompositions.attention import attention_on_gpu, is_ours_on_gpu
from mlirfuse.frontend.decompositions.bags import embedding_bag
from mlirfuse.frontend.decompositions.flex import flex_attention
from mlirfuse.frontend.decompositions.layouts import memory_order
from mlirfuse.frontend.decompositions.masks import differentiable_put
from mlirfuse.frontend.decompositions.running_products import cumprod, is_differentiated_cumprod


def replace_composites(module: fx.GraphModule) -> None:
    ours = {F.embedding_bag: embedding_bag, torch.ops.higher_order.flex_attention: flex_attention}
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in ours:
            node.target = ours[node.target]
            module.recompile()
        elif put := differentiable_put(node):
            node.op, node.target = "call_function", put
            module.recompile()
        elif is_differentiated_cumprod(node):
            node.op, node.target = "call_function", cumprod
            module.recompile()
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), _example)
        if _example(node) is not None and is_ours_on_gpu(*arguments, **keywords):
            node.target = attention_on_gpu
            node.update_kwarg("order", memory_order(_example(node)))
            module.recompile()


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
