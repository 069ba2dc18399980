"""What the back ends call: a rule for each math op, and the conversions between float types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirfuse.codegen.math import (
    conversions,
    exponential,
    hyperbolic,
    logarithm,
    saturating,
    trigonometric,
)
from mlirfuse.codegen.math.formats import FORMATS
from mlirfuse.codegen.math.primitives import Primitives
from mlirfuse.dtypes import is_narrow_float
from mlirfuse.errors import CompileError
from mlirfuse.ir.builders.calls import Functions
from mlirfuse.ir.builders.values import Value, apply, from_lanes

# A rule takes the library and then the op's operands.
Rules = dict[str, Callable[..., Value]]

_NAMED_AS_IN_C = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "cbrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
# The C function for each op that may lack a rule.
C_NAMES = {f"math.{name}": name for name in _NAMED_AS_IN_C}
C_NAMES |= {"math.powf": "pow", "arith.remf": "fmod"}

ANY_WIDTH: Rules = {
    "math.sqrt": lambda _, x: apply("math.sqrt", x),
    "math.rsqrt": lambda _, x: 1.0 / apply("math.sqrt", x),
    "arith.divf": lambda _, a, b: a / b,
    "arith.maximumf": lambda target, a, b: target.maximum(a, b),
    "arith.minimumf": lambda target, a, b: target.minimum(a, b),
    "math.exp": exponential.exp,
}
F64: Rules = ANY_WIDTH | {"math.log": logarithm.log_f64}
F32: Rules = ANY_WIDTH | {
    "math.exp2": exponential.exp2,
    "math.expm1": exponential.expm1,
    "math.log": logarithm.log,
    "math.log2": logarithm.log2,
    "math.log10": logarithm.log10,
    "math.log1p": logarithm.log1p,
    "math.powf": logarithm.power,
    "math.tanh": saturating.tanh,
    "math.erf": saturating.erf,
    "math.sin": trigonometric.sin,
    "math.cos": trigonometric.cos,
    "math.asin": trigonometric.asin,
    "math.acos": trigonometric.acos,
    "math.atan": trigonometric.atan,
    "math.atan2": trigonometric.atan2,
    "math.sinh": hyperbolic.sinh,
    "math.cosh": hyperbolic.cosh,
    **hyperbolic.Inverses().rules,
}
COARSE_F32: Rules = {
    # A divisor that is the same along a row then leaves the loop.
    "arith.divf": lambda target, a, b: a * target.reciprocal(b),
    "math.exp": exponential.coarse_exp,
    "math.exp2": exponential.coarse_exp2,
    "math.powf": logarithm.coarse_power,
    "math.tanh": saturating.coarse_tanh,
    "math.erf": saturating.coarse_erf,
}


class MathLibrary(Primitives, ABC):
    """Builds math at the insertion point. A lane's result never depends on the other lanes.

    `saturate_e4m3` says whether too large a number becomes the largest f8E4M3FN, as it does in
    torch 2.13, or NaN.
    """

    external_prefix = ""  # goes before the name of a C function

    def __init__(self, module_body: ir.Block, *, saturate_e4m3: bool = True) -> None:
        self.module_body = module_body
        self.saturate_e4m3 = saturate_e4m3
        self.rules = {"f32": dict(F32), "f64": dict(F64)}
        self.coarse_rules = {"f32": dict(COARSE_F32), "f64": {}}

    def handles(self, op_name: str) -> bool:
        return op_name in C_NAMES or op_name in ANY_WIDTH

    def call(self, op_name: str, operands: Sequence[Value], coarse: bool = False) -> Value:
        """The op on f32 or f64 operands, within about 2 ulp.

        `coarse` allows a relative error near 2**-20 and flushed denormals.
        """
        dtype = operands[0].dtype
        if not self.handles(op_name) or dtype not in self.rules:
            raise CompileError(f"the math library has no {op_name} for {dtype}")
        lanes = max(operand.lanes for operand in operands)
        operands = [operand.splat(lanes) for operand in operands]
        rule = self.coarse_rules[dtype].get(op_name) if coarse else None
        rule = rule or self.rules[dtype].get(op_name)
        return rule(self, *operands) if rule else self.call_external(C_NAMES[op_name], *operands)

    def call_external(self, name: str, *operands: Value) -> Value:
        """The C function of this name, on one lane at a time."""
        call, first = Functions(self.module_body).call, operands[0]
        symbol = self.external_prefix + name + ("f" if first.dtype == "f32" else "")
        lanes = ([operand[lane] for operand in operands] for lane in range(first.lanes))
        return from_lanes([call(symbol, first.dtype, *arguments) for arguments in lanes])

    @abstractmethod
    def maximum(self, a: Value, b: Value) -> Value:
        """NaN wins. The sign of a zero is left open."""

    @abstractmethod
    def minimum(self, a: Value, b: Value) -> Value:
        """NaN wins. The sign of a zero is left open."""

    @abstractmethod
    def converts(self, dtype: str) -> bool:
        """Whether arith's casts between f32 and this narrow type are single instructions."""

    def widen(self, stored: Value, dtype: str) -> Value:
        """The f32 for a stored `dtype`. bf16 is stored as i16, and float8 as i8."""
        if dtype == "bf16":
            return conversions.widen_bf16(stored)
        if not is_narrow_float(dtype) or self.converts(dtype):
            return stored.to("f32")
        if dtype == "f8E5M2":  # the high byte of an f16
            return self.widen((stored.to("i16", signed=False) << 8).bitcast("f16"), "f16")
        return conversions.widen(stored.bitcast(FORMATS[dtype].integer), FORMATS[dtype])

    def narrow(self, x: Value, dtype: str) -> Value:
        """The stored form of the nearest `dtype`. An f64 goes by way of f32, as in torch."""
        if not is_narrow_float(dtype):
            return x.to(dtype)
        x, form = x.to("f32"), FORMATS[dtype]
        if self.converts(dtype):
            result = x.to(dtype)
        elif dtype == "bf16":
            result = conversions.narrow_bf16(x)
        else:
            result = conversions.narrow(x, form, self._saturates(dtype))
        return result.bitcast("f16" if dtype == "f16" else form.integer)

    def round_to(self, x: Value, dtype: str) -> Value:
        """The same f32 as `widen(narrow(x, dtype), dtype)`, for less."""
        if not is_narrow_float(dtype) or self.converts(dtype):
            return self.widen(self.narrow(x, dtype), dtype)
        if dtype == "bf16":
            return conversions.round_to_bf16(x.to("f32"))
        return conversions.round_to(self, x.to("f32"), FORMATS[dtype], self._saturates(dtype))

    def _saturates(self, dtype: str) -> bool:
        return dtype == "f8E4M3FN" and self.saturate_e4m3
