"""Functions of the llvm dialect, and calls of them. A type of "" is void."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLLVM import FunctionType

from mlirfuse.ir.builders.values import Value, mlir_type


class Functions:
    """Those of one module. One that is called and not defined is declared."""

    def __init__(self, body: ir.Block) -> None:
        self.body, self._known = body, set[str]()

    def _declare(
        self, name: str, result: str, arguments: Sequence[str], lanes: int = 1
    ) -> ir.Operation:
        self._known.add(name)
        returned = mlir_type(result, lanes) if result else ir.Type.parse("!llvm.void")
        signature = FunctionType.get(returned, [mlir_type(dtype, lanes) for dtype in arguments])
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "function_type": ir.TypeAttr.get(signature),
        }
        with ir.InsertionPoint(self.body):
            return ir.Operation.create("llvm.func", attributes=attributes, regions=1)

    @contextmanager
    def define(self, name: str, result: str, *arguments: str) -> Iterator[list[Value]]:
        """Build inside it, and end with `leave`. It is never inlined."""
        function = self._declare(name, result, arguments)
        function.attributes["no_inline"] = ir.UnitAttr.get()
        block = function.regions[0].blocks.append(*map(mlir_type, arguments))
        with ir.InsertionPoint(block):
            yield [Value(*pair) for pair in zip(block.arguments, arguments, strict=True)]

    def call(self, callee: str | Value, result: str, *arguments: Value, lanes: int = 1) -> Value:
        """By name or by address. The value of a void call must not be used.

        The arguments and the result all have so many `lanes`.
        """
        raws = [argument.raw for argument in arguments]
        attributes: dict[str, ir.Attribute] = {}
        if isinstance(callee, Value):
            raws.insert(0, callee.raw)
        else:
            attributes["callee"] = ir.FlatSymbolRefAttr.get(callee)
            if callee not in self._known and callee not in ir.SymbolTable(self.body.owner):
                self._declare(callee, result, [argument.dtype for argument in arguments], lanes)
            self._known.add(callee)
        attributes |= without_bundles(len(raws))
        op = ir.Operation.create(
            "llvm.call", [mlir_type(result, lanes)] if result else [], raws, attributes
        )
        return Value(op.result if result else None, result, lanes)


def without_bundles(operands: int) -> dict[str, ir.Attribute]:
    """What a call of so many plain operands must say of them."""
    sizes = {"operandSegmentSizes": [operands, 0], "op_bundle_sizes": []}
    return {name: ir.DenseI32ArrayAttr.get(counts) for name, counts in sizes.items()}


def leave(*result: Value) -> None:
    ir.Operation.create("llvm.return", [], [value.raw for value in result])
