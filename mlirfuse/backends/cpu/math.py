"""The math library on the CPU: portable, with shortcuts for AVX2 and AVX-512."""

import functools
from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirfuse.codegen.intrinsics import call
from mlirfuse.codegen.math import coefficients, exponential, saturating
from mlirfuse.codegen.math.formats import F32, FORMATS
from mlirfuse.codegen.math.library import MathLibrary
from mlirfuse.codegen.math.primitives import magnitude, mended, nan_where, with_sign_of
from mlirfuse.codegen.vectors import iota
from mlirfuse.dtypes import integer_like, size_of
from mlirfuse.ir.builders.calls import Functions
from mlirfuse.ir.builders.values import Value, apply, constant, constants, from_lanes, select
from mlirfuse.units import WORD

_AVX2_LANES, _AVX512_LANES = 8, 16
_FMA_FEATURES = {"fma", "avx512f", "neon"}  # on 64-bit Arm, it is a part of NEON
_CURRENT_ROUNDING = 4  # the rounding operand that means "as MXCSR says"
_ROUND_DOWN_QUIETLY = 0b1001  # vreduceps: towards minus infinity, with no inexact exception
_THREE_QUARTERS_OR_NAN = 0b1111  # vgetmantps: into [0.75, 1.5), and NaN for a negative number
_EXP_IS_ZERO = -104.0  # below this, exp(x) is under half the smallest denormal
# SLEEF names a function by its error in tenths of an ulp, which is "u10" for all but these.
_SLEEF_ERRORS = {"erfc": "u15", "fmod": ""}
# Past these sizes of its first operand, SLEEF overflows on the way to a finite result.
_SLEEF_LIMITS = {"sinh": 709.0, "cosh": 709.0, "asinh": 1e150, "acosh": 1e150, "log1p": 1e300}
_SLEEF_LARGEST_QUOTIENT = 2.0**100
# These give a denormal back unchanged, and SLEEF rounds the smallest one away.
_UNIT_SLOPE_AT_ZERO = {"tan", "sinh", "tanh", "asinh", "atanh", "log1p"}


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


def _remainder(target: MathLibrary, a: Value, b: Value) -> Value:
    """Exact: a quotient whose units are still there is at most one too large when rounded."""
    size, divisor = magnitude(a), magnitude(b)
    quotient = size / divisor
    rest = target.fma(-apply("math.trunc", quotient), divisor, size)
    rest = select(size < divisor, size, select(rest < 0.0, rest + divisor, rest))
    huge = quotient >= 2.0 ** FORMATS[a.dtype].mantissa_bits
    return mended(with_sign_of(a, rest), huge, lambda: target.call_external("fmod", a, b))


class CpuMath(MathLibrary):
    """`features` are LLVM's names for what the processor has, such as "avx2" and "fma"."""

    def __init__(
        self,
        module_body: ir.Block,
        features: frozenset[str],
        *,
        saturate_e4m3: bool = True,
        sleef: bool = True,
    ) -> None:
        super().__init__(module_body, saturate_e4m3=saturate_e4m3)
        self.features = features
        self.has_fma = bool(features & _FMA_FEATURES)
        self.has_avx512 = "avx512f" in features
        if self.has_avx512:
            self.table_size = 2 * _AVX512_LANES
            self.rules["f32"]["math.exp"] = _exp_avx512
        elif "avx2" in features and self.has_fma:
            self.table_size = _AVX2_LANES
        # SLEEF's take several times as long as eager's, which come from MKL.
        self.rules["f64"] |= {"math.tanh": saturating.tanh_f64, "math.erf": saturating.erf_f64}
        self.has_sleef = sleef and self.table_size > 0
        if self.has_fma:
            for rules in self.rules.values():
                rules["arith.remf"] = _remainder

    def call_external(self, name: str, *operands: Value) -> Value:
        """SLEEF's form for the widest registers, which take its operands and its result."""
        in_libm, dtype = (
            functools.partial(super().call_external, name, *operands),
            operands[0].dtype,
        )
        if not self.has_sleef:
            return in_libm()
        isa, width = ("avx512f", _AVX512_LANES) if self.has_avx512 else ("avx2", _AVX2_LANES)
        width, letter = (width, "f") if dtype == "f32" else (width // 2, "d")
        symbol = f"Sleef_{name}{letter}{width}_{_SLEEF_ERRORS.get(name, 'u10')}{isa}"
        function = functools.partial(Functions(self.module_body).call, symbol, dtype, lanes=width)
        result = _by_register(width, function, *operands)
        if name in _UNIT_SLOPE_AT_ZERO:
            result = select(
                magnitude(operands[0]) < FORMATS[dtype].smallest_normal, operands[0], result
            )
        if name == "fmod":
            beyond = magnitude(operands[0] / operands[1]) > _SLEEF_LARGEST_QUOTIENT
        elif name in _SLEEF_LIMITS:
            beyond = magnitude(operands[0]) > _SLEEF_LIMITS[name]
        else:
            return result
        return mended(result, beyond, in_libm)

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

    def permuted_lanes(self, dtype: str) -> int:
        """How many elements `permuted` takes at most."""
        return (
            (_AVX512_LANES if self.has_avx512 else _AVX2_LANES) * WORD // max(WORD, size_of(dtype))
        )

    def permuted(self, vector: Value, picks: Value) -> Value:
        """A shuffle within one register, whose picks are known only at run time."""
        picks, bits = picks.to("i32"), vector.bitcast(integer_like(vector.dtype))
        if size_of(vector.dtype) > WORD:
            picks = (picks * 2).shuffle([i // 2 for i in range(2 * picks.lanes)])
            picks += iota(picks.lanes, "i32") & 1
        words = (
            bits.bitcast("i32") if size_of(vector.dtype) > WORD else bits.to("i32", signed=False)
        )
        width = self.permuted_lanes("i32")
        name = "x86.avx512.permvar.si.512" if self.has_avx512 else "x86.avx2.permd"
        words = _by_register(width, functools.partial(call, name, "i32", width), words, picks)
        return (words if size_of(vector.dtype) > WORD else words.to(bits.dtype)).bitcast(
            vector.dtype
        )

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
