"""Replaces the instructions that ptxas, and the driver's copy of it, miscompile.

LLVM also forms them out of other arithmetic, and has no switch for them, so this comes after it.
"""

import re

# As LLVM writes them: after a tab, with no predicate, and with constants in registers.
_PACKED = re.compile(r"(?<=\t)(\w+)(\.relu)?\.([su]16)x2\s+(%\w+), (%\w+), (%\w+);")
_NEGATION = re.compile(r"(?<=\t)neg\.s(16|32)\s+(%\w+), (%\w+);")


def _by_halves(packed: re.Match[str]) -> str:
    """Given `add.s16x2` with a constant, CUDA 12.9 and 13.0 can add zero to one half."""
    operation, relu, kind, result, left, right = packed.groups()
    lines = [
        ".reg .b16 \ta<2>, b<2>;",
        f"mov.b32 \t{{a0, a1}}, {left};",
        f"mov.b32 \t{{b0, b1}}, {right};",
    ]
    for half in (0, 1):
        lines.append(f"{operation}.{kind} \ta{half}, a{half}, b{half};")
        if relu:  # which a single 16-bit integer lacks
            lines.append(f"max.s16 \ta{half}, a{half}, 0;")
    return "\n\t".join(["{", *lines, f"mov.b32 \t{result}, {{a0, a1}};", "}"])


def _as_complement(negation: re.Match[str]) -> str:
    """For sm_90 and sm_100, CUDA 13.0 joins `min(min(a, -b), c)` into one that lacks the sign.

    `max` is no better, and `0 - b` and `b * -1` count as negations. `~(b - 1)` does not.
    """
    bits, result, operand = negation.groups()
    return f"add.s{bits} \t{result}, {operand}, -1;\n\tnot.b{bits} \t{result}, {result};"


def avoided_in(ptx: str) -> str:
    if "16x2" in ptx:
        ptx = _PACKED.sub(_by_halves, ptx)
    return _NEGATION.sub(_as_complement, ptx) if "neg.s" in ptx else ptx
