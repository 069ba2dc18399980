"""The math library on the CPU: portable, with shortcuts for AVX2 and AVX-512."""

from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirfuse.codegen.intrinsics import call
from mlirfuse.codegen.math import coefficients, exponential
from mlirfuse.codegen.math.formats import F32
from mlirfuse.codegen.math.library import MathLibrary
from mlirfuse.codegen.math.primitives import nan_where
from mlirfuse.ir.builders.values import Value, constant, constants, from_lanes, select

_AVX2_LANES, _AVX512_LANES = 8, 16
_CURRENT_ROUNDING = 4  # the rounding operand that means "as MXCSR says"
_ROUND_DOWN_QUIETLY = 0b1001  # vreduceps: towards minus infinity, with no inexact exception
_THREE_QUARTERS_OR_NAN = 0b1111  # vgetmantps: into [0.75, 1.5), and NaN for a negative number
_EXP_IS_ZERO = -104.0  # below this, exp(x) is under half the smallest denormal


def _by_register(width: int, function: Callable[..., Value], *operands: Value) -> Value:
    """Apply a function of exactly `width` lanes to any number of lanes."""
    lanes = operands[0].lanes
    if lanes == width:
        return function(*operands)
    if lanes == 1:
        return function(*(operand.splat(width) for operand in operands))[0]
    results = []
    for start in range(0, lanes, width):
        picks = [min(start + lane, lanes - 1) for lane in range(width)]
        results.append(function(*(operand.shuffle(picks) for operand in operands)))
    return from_lanes([results[lane // width][lane % width] for lane in range(lanes)])


def _avx512(name: str, *operands: Value, control: int | None = None) -> Value:
    """The unmasked form of an AVX-512 instruction on f32. `control` is its immediate byte."""

    def on_register(*registers: Value) -> Value:
        immediate = [] if control is None else [constant(control, "i32")]
        unmasked = [constant(0, "f32", _AVX512_LANES), constant(-1, "i16")]
        arguments = [*registers, *immediate, *unmasked, constant(_CURRENT_ROUNDING, "i32")]
        return call(f"x86.avx512.mask.{name}.ps.512", "f32", _AVX512_LANES, *arguments)

    return _by_register(_AVX512_LANES, on_register, *operands)


def _exp_avx512(target: MathLibrary, x: Value) -> Value:
    """Needs no clamp above: a polynomial of even degree stays positive, and vscalefps overflows."""
    _, exponent, rest = exponential.reduce_by_ln2(target, x, F32.rounder)
    result = _avx512("scalef", target.polynomial(rest, coefficients.EXP), exponent)
    return select(x < _EXP_IS_ZERO, 0.0, result)


class CpuMath(MathLibrary):
    """`features` are LLVM's names for what the processor has, such as "avx2" and "fma"."""

    def __init__(
        self, module_body: ir.Block, features: frozenset[str], *, saturate_e4m3: bool = True
    ) -> None:
        super().__init__(module_body, saturate_e4m3=saturate_e4m3)
        self.features = features
        self.has_fma = bool(features & {"fma", "avx512f"})
        self.has_avx512 = "avx512f" in features
        if self.has_avx512:
            self.table_size = 2 * _AVX512_LANES
            self.rules["f32"]["math.exp"] = _exp_avx512
        elif "avx2" in features and self.has_fma:
            self.table_size = _AVX2_LANES

    def converts(self, dtype: str) -> bool:
        # Not bf16: AVX-512's instruction for it flushes denormals, and torch keeps them.
        return dtype == "f16" and bool(self.features & {"f16c", "avx512f"})

    def maximum(self, a: Value, b: Value) -> Value:
        return self._or_nan(select(b > a, b, a), b)

    def minimum(self, a: Value, b: Value) -> Value:
        return self._or_nan(select(b < a, b, a), b)

    def _or_nan(self, result: Value, source: Value) -> Value:
        """x86's max and min pass on the NaN of one operand only. This adds the other's."""
        if self.has_avx512:
            return select(source.is_nan(), source, result)  # becomes the instruction's mask
        return nan_where(source.is_nan(), result)

    def lookup(self, table: Sequence[float], index: Value) -> Value:
        def in_two_registers(picks: Value) -> Value:
            low, high = (constants(half, "f32") for half in (table[:16], table[16:]))
            return call("x86.avx512.vpermi2var.ps.512", "f32", _AVX512_LANES, low, picks, high)

        def in_one_register(picks: Value) -> Value:
            return call("x86.avx2.permps", "f32", _AVX2_LANES, constants(table, "f32"), picks)

        if self.has_avx512:
            return _by_register(_AVX512_LANES, in_two_registers, index)
        return _by_register(_AVX2_LANES, in_one_register, index)

    def coarse_exp2(self, x: Value) -> Value:
        if "avx512dq" not in self.features:
            return super().coarse_exp2(x)
        fraction = _avx512("reduce", x, control=_ROUND_DOWN_QUIETLY)
        result = _avx512("scalef", self.polynomial(fraction, coefficients.EXP2_COARSE_FLOOR), x)
        return select(x < 1 - F32.bias, 0.0, result)  # an underflow would take the slow path

    def split_exponent(self, x: Value) -> tuple[Value, Value]:
        if not self.has_avx512 or x.dtype != "f32":
            return super().split_exponent(x)
        mantissa = _avx512("getmant", x, control=_THREE_QUARTERS_OR_NAN)
        return mantissa, _avx512("getexp", x) - _avx512("getexp", mantissa)
