"""The key of a graph from Dynamo: all that can change what AOTAutograd and we make of it.

Torch's own key loads Inductor's back ends and hashes their sources, which takes longer than
compiling a small graph does.
"""

import hashlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from mlirfuse import torch_private
from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.driver.control_flow import is_control_flow
from mlirfuse.driver.session import Session
from mlirfuse.driver.variants.binaries import describe
from mlirfuse.frontend.partition.support import tensors_in
from mlirfuse.torch_private import (
    BypassAOTAutogradCache,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    TracingContext,
    check_node_safe,
)

_LITERALS = (
    *(bool, int, float, complex, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, type
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def graph_key(module: fx.GraphModule, fakes: Sequence[Any], session: Session) -> str:
    """Raises `BypassAOTAutogradCache` if the graph depends on code that no key could cover."""
    if not isinstance(module, fx.GraphModule):
        raise BypassAOTAutogradCache("it takes a list")
    parts = *_graph(module), *_inputs(fakes), *_targets(module, session), *_settings(session)
    return DiskCache.key("graph", *map(repr, parts))


def _graph(module: fx.GraphModule) -> Iterator[object]:
    if module.meta.get("_checkpoint_context_fn") or hasattr(module, "saved_tensors_hooks_pack_0"):
        raise BypassAOTAutogradCache("a function of the user's decides what is saved")
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def operand(value: Any) -> object:
        if isinstance(value, fx.Node):
            return numbers[value], None
        if not isinstance(value, _LITERALS):
            raise BypassAOTAutogradCache(f"an operand is a {type(value).__name__}")
        return repr(value)

    for node in module.graph.nodes:
        operands = fx.node.map_aggregate((node.args, node.kwargs), operand)
        yield node.op, operands, node.meta.get("custom"), node.meta.get("recompute")
        if node.op == "placeholder":  # whether a CUDA graph reads it where it lies
            yield node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        elif node.op == "get_attr":
            yield from _attribute(fx.graph_module._get_attr(module, node.target))
        elif node.op != "output":
            yield _callee(node)


def _attribute(value: Any) -> Iterator[object]:
    if isinstance(value, fx.GraphModule):
        yield from _graph(value)
    elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        with torch_private.unset_fake_temporarily():
            memory = value.detach().cpu().resolve_conj().resolve_neg().contiguous().flatten()
            yield _layout(value), hashlib.sha256(memory.view(torch.uint8).numpy()).hexdigest()
    else:
        raise BypassAOTAutogradCache(f"it holds a {type(value).__name__}")


def _callee(node: fx.Node) -> str:
    target = node.target
    is_plain = isinstance(target, types.FunctionType) and target.__closure__ is None
    if is_plain and target.__module__.startswith("mlirfuse."):  # the fingerprint covers it
        return f"{target.__module__}.{target.__qualname__}"
    if not is_control_flow(node):  # whose bodies are all in the graph
        check_node_safe(node)
    if node.op == "call_method" or isinstance(target, HigherOrderOperator):
        return str(target)
    if isinstance(target, (OpOverload, OpOverloadPacket)):
        # A custom operator's shapes, gradient and decomposition are traced from the user's code.
        if str(target).startswith(("aten.", "prims.")):
            return str(target)
    elif isinstance(target, _FUNCTIONS) and not node.meta.get("is_wrapped"):
        return f"{getattr(target, '__module__', '')}.{target.__qualname__}"
    raise BypassAOTAutogradCache(f"it calls {target}")


def _layout(tensor: torch.Tensor) -> object:
    place = tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset()
    history = tensor.requires_grad, tensor.is_leaf, tensor._is_view(), tensor.is_inference()
    gradient = tensor.grad_dtype if tensor.is_leaf else None
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return place, history, gradient, is_parameter, tensor.is_neg(), tensor.is_conj()


def _inputs(fakes: Sequence[Any]) -> Iterator[object]:
    """A dynamic size's first value is left out, or a server's first request would decide a hit."""
    shape_env, first_alike = TracingContext.get().fake_mode.shape_env, dict[object, int]()
    for number, fake in enumerate(fakes):
        if isinstance(fake, _SYMBOLIC):
            yield fake, shape_env.bound_sympy(fake.node.expr)
        elif isinstance(fake, _LITERALS):
            yield fake
        elif type(fake) is FakeTensor and fake.layout == torch.strided and not fake.is_nested:
            identities = ("tensor", id(fake)), ("memory", torch_private._storage_id(fake))
            yield _layout(fake), [first_alike.setdefault(each, number) for each in identities]
        else:
            raise BypassAOTAutogradCache(f"an input is a {type(fake).__name__}")
    yield shape_env.settings, sorted(map(str, shape_env.var_to_hint_override.items()))


def _targets(module: fx.GraphModule, session: Session) -> Iterator[object]:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    gpus = {tensor.device for value in values for tensor in tensors_in(value) if tensor.is_cuda}
    for place in (torch.device("cpu"), *sorted(gpus, key=str)):
        yield place, describe(session.device_for(place).target)


def _settings(session: Session) -> Iterator[object]:
    yield session.options, sorted(map(str, session.user_hints.items()))
    yield torch.__version__, torch.version.git_version, torch.compiler.config.cache_key_tag
    yield torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()
    yield torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()
    yield torch.are_deterministic_algorithms_enabled()
    for kind in ("cpu", "cuda"):
        yield torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    # These choose a library's kernel while a graph is traced, and so an operator or a layout.
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    yield torch.backends.mkldnn.enabled, cudnn.enabled, cudnn.deterministic, cudnn.benchmark
    yield cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    yield cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()
    yield torch_private._get_sdp_priority_order(), torch.backends.opt_einsum.enabled
    for config in (torch_private._functorch.config, torch_private._config):
        settings = config.get_config_copy()
        if any(map(callable, settings.values())):
            raise BypassAOTAutogradCache("a setting of AOTAutograd's is a function")
        yield sorted(settings.items())
