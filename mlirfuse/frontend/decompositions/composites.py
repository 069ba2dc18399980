"""The functions that are replaced in Dynamo's graph, since tracing would hide their structure."""

import torch
import torch.nn.functional as F
from torch import fx

from mlirfuse.frontend.decompositions.bags import embedding_bag
from mlirfuse.frontend.decompositions.flex import flex_attention
from mlirfuse.frontend.decompositions.masks import differentiable_put


def replace_composites(module: fx.GraphModule) -> None:
    ours = {F.embedding_bag: embedding_bag, torch.ops.higher_order.flex_attention: flex_attention}
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in ours:
            node.target = ours[node.target]
            module.recompile()
        elif put := differentiable_put(node):
            node.op, node.target = "call_function", put
            module.recompile()
