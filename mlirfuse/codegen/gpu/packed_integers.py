"""Takes PTX's arithmetic on pairs of 16-bit integers apart, because ptxas miscompiles it.

Given `add.s16x2` with a constant, the ptxas of CUDA 12.9 and 13.0 can add zero to one half, and so
can the driver's copy of it. LLVM also narrows wider arithmetic to these instructions, and has no
switch for them, so they are replaced after it.
"""

import re

_PACKED = re.compile(r"\b(\w+)(\.relu)?\.([su]16)x2\s+(%\w+), (%\w+), (%\w+);")


def _by_halves(packed: re.Match[str]) -> str:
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


def unpacked(ptx: str) -> str:
    return _PACKED.sub(_by_halves, ptx) if "16x2" in ptx else ptx
