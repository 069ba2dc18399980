"""NVIDIA's math library. Linking it is slow, so it is kept for the functions that need it."""

import functools
import re
from pathlib import Path

from mlirfuse.errors import CompileError

# convert-gpu-to-nvvm calls libdevice even for these, which the hardware computes exactly.
_INTRINSICS = {name: name for name in ("ceil", "copysign", "fabs", "floor", "fma", "sqrt")}
_INTRINSICS |= {"fmax": "maxnum", "fmin": "minnum", "rint": "roundeven"}
_FUNCTION = rf"@__nv_({'|'.join(_INTRINSICS)})(f?)\("
_CALL = re.compile(_FUNCTION)
_DECLARATION = re.compile(rf"\ndeclare \w+ {_FUNCTION}.*")


def without_needless_calls(llvm_ir: str) -> str:
    """Use LLVM's intrinsics, which need no declaration, wherever they give the same result."""

    def intrinsic(call: re.Match[str]) -> str:
        return f"@llvm.{_INTRINSICS[call[1]]}.{'f32' if call[2] else 'f64'}("

    return _CALL.sub(intrinsic, _DECLARATION.sub("", llvm_ir))


def is_needed_by(llvm_ir: str) -> bool:
    return "@__nv_" in llvm_ir


@functools.cache
def bitcode() -> bytes:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device")).read_bytes()
    except (ImportError, RuntimeError, OSError) as error:
        advice = "install it with `pip install 'mlirfuse[cuda]'`"
        raise CompileError(f"this kernel needs NVIDIA's libdevice: {advice}") from error
