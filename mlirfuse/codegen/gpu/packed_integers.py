"""Takes PTX's arithmetic on pairs of 16-bit integers apart, because ptxas miscompiles it.

Given `add.s16x2` with a constant, the ptxas of CUDA 12.9 and 13.0 can add zero to one half, and so
can the driver's copy of it. LLVM also narrows wider arithmetic to these instructions, and has no
switch for them, so they are replaced after it.
"""

import re

_PACKED = re.compile(r"(\w+\.[su]16)x2\s+(%\w+), (%\w+), (%\w+);")
_BY_HALVES = r"""{
	.reg .b16 	a<2>, b<2>;
	mov.b32 	{a0, a1}, \3;
	mov.b32 	{b0, b1}, \4;
	\1 	a0, a0, b0;
	\1 	a1, a1, b1;
	mov.b32 	\2, {a0, a1};
	}"""


def unpacked(ptx: str) -> str:
    return _PACKED.sub(_BY_HALVES, ptx) if "16x2" in ptx else ptx
