"""The conversions that LLVM calls where a CPU has no instruction for half or bfloat.

C compilers get them from compiler-rt or a recent libgcc, and a Python process has neither to hand.
"""

import functools
from collections.abc import Callable

from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.codegen.math.formats import FORMATS
from mlirfuse.ir.builders.values import Value, apply, constant, mlir_type, select, smaller
from mlirfuse.ir.context import mlir_context
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.targets import CPU_LEVELS

# Each function's argument and result.
SIGNATURES = {
    "__truncsfhf2": ("f32", "f16"),
    "__truncdfhf2": ("f64", "f16"),
    "__truncsfbf2": ("f32", "bf16"),
    "__truncdfbf2": ("f64", "bf16"),
    "__extendhfsf2": ("f16", "f32"),
    "__extendhfdf2": ("f16", "f64"),
}


def needed_by(code: bytes) -> tuple[bytes, ...]:
    """The objects that must be linked with this one."""
    return tuple(object_code(name) for name in SIGNATURES if name.encode() in code)


@functools.cache
def object_code(name: str) -> bytes:
    """One of `SIGNATURES`, for any processor of this family, as exported code may call it."""
    source, target = SIGNATURES[name]
    convert = _widened if source == "f16" else _narrowed
    with mlir_context():
        module = _module(name, source, target, convert)
        Pipeline.named("lower-cpu").run(module)
        llvm_ir = machine_code.llvm_ir(module)
    return machine_code.cpu_object(llvm_ir, *CPU_LEVELS["portable"])


def _module(
    name: str, source: str, target: str, convert: Callable[[Value, str], Value]
) -> ir.Module:
    signature = ir.FunctionType.get([mlir_type(source)], [mlir_type(target)])
    attributes = {"sym_name": ir.StringAttr.get(name), "function_type": ir.TypeAttr.get(signature)}
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = ir.Operation.create("func.func", attributes=attributes, regions=1)
    entry = function.regions[0].blocks.append(mlir_type(source))
    with ir.InsertionPoint(entry):
        result = convert(Value(entry.arguments[0], source), target)
        ir.Operation.create("func.return", [], [result.raw])
    return module


def _narrowed(value: Value, dtype: str) -> Value:
    """Rounds once, to nearest even."""
    bias, fraction = FORMATS[dtype].bias, FORMATS[dtype].mantissa_bits
    wide_bias, wide_fraction = FORMATS["f64"].bias, FORMATS["f64"].mantissa_bits
    wide = value.to("f64")
    magnitude = apply("math.absf", wide)
    bits, dropped = magnitude.bitcast("i64"), wide_fraction - fraction
    infinity = (2 * bias + 1) << fraction

    rounded = (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped
    normal = smaller(rounded - ((wide_bias - bias) << fraction), infinity)
    # The last place of this number is the smallest subnormal, so adding it does the rounding.
    anchor = constant(2.0 ** (1 - bias + dropped), "f64")
    subnormal = (magnitude + anchor).bitcast("i64") - anchor.bitcast("i64")

    finite = select(magnitude < 2.0 ** (1 - bias), subnormal, normal)
    unsigned = select(wide.is_nan(), infinity | 1 << fraction - 1, finite)
    return (unsigned | (wide.bitcast("i64") >> 48) & 0x8000).to("i16").bitcast(dtype)


def _widened(half: Value, dtype: str) -> Value:
    bits = half.bitcast("i16").to("i32", signed=False)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + ((127 - 15) << 23)
    subnormal = (magnitude.to("f32") * 2.0**-24).bitcast("i32")
    finite = select(magnitude < 0x0400, subnormal, normal)
    unsigned = select(magnitude >= 0x7C00, normal | 0x7F800000, finite)
    return (unsigned | (bits & 0x8000) << 16).bitcast("f32").to(dtype)
