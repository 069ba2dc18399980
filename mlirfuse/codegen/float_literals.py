"""Rewrites the float literals that MLIR's LLVM 24 prints, so that llvmlite's LLVM 22 reads them.

LLVM 24 prints `f0x3FB8AA3B`, `+inf`, `-nan(0x1)` and decimals that are exact only once rounded to
their type. LLVM 22 wants bits: `0xH` for half, `0xR` for bfloat, and a double's for the others.
"""

import functools
import re
import struct

# Bits of exponent and of fraction.
_LAYOUTS = {"half": (5, 10), "bfloat": (8, 7), "float": (8, 23), "double": (11, 52)}

# Strings come first, so that the text inside them is passed over.
_STRING_OR_LITERAL = re.compile(
    r'"[^"]*"| (f0x[0-9A-F]+|[-+](?:inf|qnan|s?nan\(0x[0-9A-Fa-f]+\))|-?\d+\.\d+e[-+]\d+)'
)
_TYPE = re.compile(r"(?<![\w.%@])(half|bfloat|float|double) ")


def for_older_llvm(llvm_ir: str) -> str:
    """The same module with every float literal written as its bits."""

    def rewritten(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        # In `fadd float %x, 1.0` and in a phi, the type stands further back on the line.
        start = match.start()
        while True:
            start = llvm_ir.rindex(" ", 0, start)
            if named := _TYPE.search(llvm_ir, start, match.start(1)):
                return " " + _spelling(named[1], match[1])

    return _STRING_OR_LITERAL.sub(rewritten, llvm_ir)


@functools.lru_cache(maxsize=1024)
def _spelling(type_name: str, literal: str) -> str:
    bits = _bits(type_name, literal)
    if type_name == "half":
        return f"0xH{bits:04X}"
    if type_name == "bfloat":
        return f"0xR{bits:04X}"
    return f"0x{_as_double(bits) if type_name == 'float' else bits:016X}"


def _bits(type_name: str, literal: str) -> int:
    if literal.startswith("f0x"):
        return int(literal[1:], 16)
    if literal[-1].isdigit():
        return _nearest(type_name, float(literal))
    exponent_bits, fraction_bits = _LAYOUTS[type_name]
    name, _, payload = literal[1:].rstrip(")").partition("(")
    sign = (literal[0] == "-") << (exponent_bits + fraction_bits)
    exponent = ((1 << exponent_bits) - 1) << fraction_bits
    quiet = (name in ("nan", "qnan")) << (fraction_bits - 1)
    return sign | exponent | quiet | int(payload or "0", 16)


def _nearest(type_name: str, number: float) -> int:
    if type_name == "bfloat":
        # A printed decimal is far closer to its bfloat than to a tie.
        return (_nearest("float", number) + 0x8000) >> 16
    code = {"half": "<e", "float": "<f", "double": "<d"}[type_name]
    return int.from_bytes(struct.pack(code, number), "little")


def _as_double(bits: int) -> int:
    """Widens in integers, since the FPU would quiet a signalling NaN and may flush a subnormal."""
    sign, exponent, fraction = (bits >> 31) << 63, (bits >> 23) & 0xFF, bits & 0x7FFFFF
    if exponent == 0xFF:
        return sign | (0x7FF << 52) | (fraction << 29)
    significand = fraction | (exponent > 0) << 23
    return sign | _nearest("double", significand * 2.0 ** (max(exponent, 1) - 150))
