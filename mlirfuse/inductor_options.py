"""Takes the options and modes that a program wrote for Inductor. See docs/from-inductor.md."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from mlirfuse import torch_private
from mlirfuse.errors import OptionError

# Inductor's switches, and the option of ours that each sets. One that is on outweighs the others.
COUNTERPARTS = {
    "triton.cudagraphs": "cuda_graphs",
    "max_autotune": "autotune",
    "max_autotune_gemm": "autotune",
    "max_autotune_pointwise": "autotune",
    "coordinate_descent_tuning": "autotune",
    "freezing": "pack_weights",
    "fallback_random": "eager_random",
}
# We always do what these turn on.
ALWAYS_ON = "emulate_precision_casts", "epilogue_fusion", "shape_padding"


def is_inductors_mode(mode: object) -> bool:
    return mode in torch_private.list_mode_options()


def is_inductors_option(name: object) -> bool:
    return isinstance(name, str) and _spelling(name) in torch_private.list_options()


def translated(given: Mapping[str, Any]) -> dict[str, bool]:
    """Our options for those of Inductor. Any that has no counterpart is ignored, with a warning."""
    ours: dict[str, bool] = {}
    for name, value in given.items():
        if counterpart := COUNTERPARTS.get(_spelling(name)):
            if not isinstance(value, bool):
                raise OptionError(f"the option '{name}' is True or False, not {value!r}")
            ours[counterpart] = ours.get(counterpart, False) or value
        elif not (_spelling(name) in ALWAYS_ON and value is True):
            warn_of_ignoring(f"option '{name}'")
    return ours


@functools.cache  # each graph brings the options anew, and Dynamo resets the warnings' own memory
def warn_of_ignoring(setting: str) -> None:
    message = f"mlirfuse ignores Inductor's {setting}, as it has nothing that corresponds"
    warnings.warn(message, stacklevel=1)


def _spelling(name: str) -> str:
    """Inductor takes hyphens for underscores."""
    return name.replace("-", "_")
