"""What the backend gives to `aot_compile`, which saves it to a file beside Dynamo's guards."""

import pickle
from collections.abc import Callable
from typing import Any

from torch import fx

from mlirfuse.driver.calls.checks import with_eager_fallback
from mlirfuse.frontend.dynamo.eager import eager_function
from mlirfuse.torch_private import (
    BundledAOTAutogradSerializableCallable,
    GraphModuleSerializableCallable,
    SerializableCallable,
)

_Captured, _Compiled = GraphModuleSerializableCallable, BundledAOTAutogradSerializableCallable


class Precompiled(SerializableCallable):
    """It keeps Dynamo's graph too, for the calls that run eagerly. With no `compiled`, all do."""

    def __init__(self, module: fx.GraphModule, compiled: Callable[..., Any] | None) -> None:
        self.module, self.compiled = module, compiled
        self.call = (
            with_eager_fallback(module, compiled, ()) if compiled else eager_function(module)
        )

    def __call__(self, *arguments: Any) -> Any:
        return self.call(*arguments)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Precompiled") -> bytes:
        captured = _Captured.serialize_compile_artifacts(_Captured(fn.module))
        compiled = fn.compiled and _Compiled.serialize_compile_artifacts(_Compiled(fn.compiled))
        return pickle.dumps((captured, compiled))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Precompiled":
        captured, compiled = pickle.loads(data)
        module = _Captured.deserialize_compile_artifacts(captured).graph_module
        return cls(module, compiled and _Compiled.deserialize_compile_artifacts(compiled))
