"""The GPU's packed float8 conversions, as LLVM IR for the host."""


def _pack(name, mantissa_bits, lowest_exponent, largest):
    """Scaled so that a step is 1, a number rounds to its code within its binade."""
    return f"""
define internal i16 @emulator.{name}(float %x) {{
  %size = call float @llvm.fabs.f32(float %x)
  %finite = call float @llvm.minnum.f32(float %size, float {largest})
  %bits = bitcast float %finite to i32
  %own = lshr i32 %bits, 23
  %exponent = call i32 @llvm.smax.i32(i32 %own, i32 {127 + lowest_exponent})
  %inverse = sub i32 {254 + mantissa_bits}, %exponent
  %scale_bits = shl i32 %inverse, 23
  %scale = bitcast i32 %scale_bits to float
  %scaled = fmul float %finite, %scale
  %rounded = call float @llvm.roundeven.f32(float %scaled)
  %steps = fptoui float %rounded to i32
  %binade = sub i32 %exponent, {127 + lowest_exponent}
  %start = shl i32 %binade, {mantissa_bits}
  %unsigned = add i32 %start, %steps
  %signed_bits = bitcast float %x to i32
  %top = lshr i32 %signed_bits, 24
  %sign = and i32 %top, 128
  %number = or i32 %unsigned, %sign
  %is_nan = fcmp uno float %x, %x
  %code = select i1 %is_nan, i32 127, i32 %number
  %byte = trunc i32 %code to i16
  ret i16 %byte
}}
define internal i16 @emulator.ff.to.{name}x2.rn(float %high, float %low) {{
  %first = call i16 @emulator.{name}(float %low)
  %second = call i16 @emulator.{name}(float %high)
  %shifted = shl i16 %second, 8
  %pair = or i16 %first, %shifted
  ret i16 %pair
}}"""


# Under the name of each intrinsic, with `emulator` in place of `llvm.nvvm`.
STAND_INS = {
    "ff.to.e4m3x2.rn": _pack("e4m3", 3, -6, 448.0),
    "ff.to.e5m2x2.rn": _pack("e5m2", 2, -14, 57344.0),
    "e4m3x2.to.f16x2.rn": """
define internal <2 x half> @emulator.e4m3x2.to.f16x2.rn(i16 %pair) {
  %bytes = bitcast i16 %pair to <2 x i8>
  %codes = sext <2 x i8> %bytes to <2 x i16>
  %moved = shl <2 x i16> %codes, splat (i16 7)
  %bits = and <2 x i16> %moved, splat (i16 -16512)
  %small = bitcast <2 x i16> %bits to <2 x half>
  %numbers = fmul <2 x half> %small, splat (half 256.0)
  %unsigned = and <2 x i16> %codes, splat (i16 127)
  %is_nan = icmp eq <2 x i16> %unsigned, splat (i16 127)
  %halves = select <2 x i1> %is_nan, <2 x half> splat (half 0xH7FFF), <2 x half> %numbers
  ret <2 x half> %halves
}""",
}
