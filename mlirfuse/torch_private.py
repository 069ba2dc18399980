"""Every private or experimental name of torch's that we import, so an upgrade starts here.

Each is found on first use: Inductor takes seconds to import, and a CPU build has no CUDA bindings.
"""

import pkgutil
from typing import Any

_NAMES = {
    "torch": "_C _dynamo _foreach_copy_ _functorch _lazy_clone",
    "torch._C": (
        "DisableTorchFunction DispatchKey _construct_storage_from_data_pointer "
        "_cuda_endAllocateToPool _cuda_exchangeDevice _cuda_getCurrentRawStream "
        "_cuda_isCurrentStreamCapturing _cuda_maybeExchangeDevice _cuda_releasePool "
        "_get_cudnn_deterministic _get_deterministic_algorithms _get_fp32_precision_getter "
        "_DisableAutocast _dispatch_keys _get_sdp_priority_order _is_any_autocast_enabled "
        "_has_storage _is_alias_of _is_cow_tensor _len_torch_dispatch_stack _storage_id "
        "_tensors_data_ptrs_at_indices_equal"
    ),
    "torch._C._autograd": "_get_current_graph_task_keep_graph",
    "torch._C._dynamo.guards": "_empty_strided_cpu _empty_strided_cuda _reinterpret_tensor",
    "torch._C._profiler": "_RecordFunctionFast",
    "torch._decomp": "decomposition_table get_decompositions",
    "torch._decomp.decompositions": (
        "apply_loss_reduction upsample_bicubic2d_default upsample_compute_output_size"
    ),
    "torch._dynamo": "convert_frame pgo",
    "torch._dynamo._trace_wrapped_higher_order_op": "TransformGetItemToIndex",
    "torch._dynamo.aot_compile_types": (
        "BundledAOTAutogradSerializableCallable GraphModuleSerializableCallable "
        "SerializableCallable"
    ),
    "torch._dynamo.backends.common": "aot_autograd",
    "torch._dynamo.backends.cudagraphs": "get_stack_traces",
    "torch._dynamo.eval_frame": "OptimizedModule innermost_fn reset_code",
    "torch._dynamo.exc": "TensorifyScalarRestartAnalysis",
    "torch._dynamo.source": "LocalSource",
    "torch._dynamo.symbolic_convert": "InstructionTranslator TensorifyState tls",
    "torch._dynamo.utils": "get_metrics_context",
    "torch._functorch": "partitioners predispatch",
    "torch._functorch._aot_autograd": "autograd_cache graph_compile runtime_wrappers",
    "torch._functorch._aot_autograd.autograd_cache": (
        "AOTAutogradCache BypassAOTAutogradCache check_node_safe should_bundle_autograd_cache "
        "should_use_local_autograd_cache"
    ),
    "torch._functorch._aot_autograd.descriptors": "GradAOTOutput InputMutationAOTOutput",
    "torch._functorch.aot_autograd": "aot_module_simplified",
    "torch._functorch.partitioners": "min_cut_rematerialization_partition",
    "torch._guards": "CompileContext TracingContext tracing",
    "torch._higher_order_ops.wrap": "tag_activation_checkpoint",
    "torch._inductor": "list_mode_options list_options",
    "torch._inductor.codecache": "sha256_hash",
    "torch._inductor.compile_fx": "cudagraphify get_static_input_idxs",
    "torch._inductor.cudagraph_trees": "get_manager",
    "torch._inductor.cudagraph_utils": "get_placeholder_info",
    "torch._inductor.output_code": "OutputCode",
    "torch._inductor.utils": "ALIGNMENT count_tangents get_first_incompatible_cudagraph_node",
    "torch._logging._internal": "LazyTraceHandler trace_log trace_structured",
    "torch._ops": "HigherOrderOperator OpOverload OpOverloadPacket OperatorBase",
    "torch._prims_common": (
        "ELEMENTWISE_TYPE_PROMOTION_KIND compute_elementwise_output_logical_to_physical_perm "
        "elementwise_dtypes is_contiguous_or_false is_non_overlapping_and_dense_or_false "
        "number_type suggest_memory_format"
    ),
    "torch._subclasses.fake_tensor": "FakeTensor FakeTensorMode unset_fake_temporarily",
    "torch._subclasses.functional_tensor": "FunctionalTensor",
    "torch.autograd": "_get_sequence_nr",
    "torch.cuda": "_sleep",
    "torch.fx.experimental": "_config",
    "torch.fx.experimental.proxy_tensor": "get_proxy_mode make_fx maybe_handle_decomp",
    "torch.fx.experimental.symbolic_shapes": (
        "ShapeEnv free_symbols free_unbacked_symbols guard_or_false has_free_symbols "
        "DimDynamic statically_known_true sym_eq"
    ),
    "torch.nn.utils.stateless": "_reparametrize_module",
    "torch.utils._dtype_abbrs": "dtype_abbrs",
    "torch.utils._pytree": (
        "SUPPORTED_NODES keystr tree_flatten tree_leaves tree_leaves_with_path tree_map_only "
        "tree_unflatten"
    ),
    "torch.utils._sympy.functions": "Max",
    "torch.utils._sympy.printers": "PythonPrinter",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    globals()[name] = found = pkgutil.resolve_name(f"{_HOMES[name]}.{name}")
    return found
