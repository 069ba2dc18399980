"""torch-mlir's own dialects and passes, which a plain context lacks."""

from torch_mlir import ir

# Loading this extension also registers torch-mlir's passes.
from torch_mlir._mlir_libs import _torchMlir
from torch_mlir.passmanager import PassManager

# On a function: no dynamic size broadcasts, so the lowering adds no run-time checks for that.
STRICT_SHAPES = "torch.assume_strict_symbolic_shapes"


def load_torch_dialects(context: ir.Context) -> None:
    """Make `torch`, `torch_c` and `tm_tensor` available in `context`. Cheap when repeated."""
    if context.is_registered_operation("torch_c.to_builtin_tensor"):
        return
    _torchMlir.register_dialect(context)
    # The bindings load the other two only as the dependencies of a pass that runs.
    passes = "builtin.module(func.func(convert-torch-to-tmtensor,convert-torch-to-linalg))"
    empty = ir.Module.create(ir.Location.unknown(context))
    PassManager.parse(passes, context).run(empty.operation)
