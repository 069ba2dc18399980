"""The options of a compilation."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from mlirfuse import inductor_options
from mlirfuse.errors import OptionError

MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cuda_graphs": False},
}


def _set_by(mode: str | None) -> Mapping[str, bool]:
    if (mode := mode or "default") in MODES:
        return MODES[mode]
    if not inductor_options.is_inductors_mode(mode):
        raise OptionError(f"unknown mode {mode!r}: the modes are {', '.join(MODES)}")
    inductor_options.warn_of_ignoring(f"mode '{mode}'")
    return MODES["default"]


def _option(default: object, kinds: type | tuple[type, ...], text: str) -> Any:
    return field(default=default, metadata={"kinds": kinds, "help": text})


@dataclass(frozen=True)
class Options:
    strict: bool = _option(
        False, bool, "Raise if a region fails to compile, instead of running it eagerly."
    )
    check: bool = _option(
        False,
        bool,
        "Compare each region with eager as it runs, and raise at the first that differs.",
    )
    hints: Mapping[str, Mapping[int, int]] | None = _option(
        None,
        Mapping,
        "Argument name to axis to size: plan for these sizes, and compile for them ahead of time.",
    )
    plans: Mapping[str, str] | None = _option(
        None, Mapping, "Kernel name to plan: pins those kernels' plans. Names may be glob patterns."
    )
    eager_random: bool = _option(
        False, bool, "Leave dropout and rand to ATen, so that they draw eager's own numbers."
    )
    dump_dir: str | os.PathLike[str] | None = _option(
        None,
        (str, os.PathLike),
        "Write every stage of each graph to this folder. The default is `MLIRFUSE_DUMP_DIR`.",
    )
    autotune: bool = _option(
        False, bool, "Time a few plans for each kernel and keep the fastest. Set by `max-autotune`."
    )
    background_compile: bool = _option(
        False,
        bool,
        "On the CPU, serve a new size with a variant that exists while a second process compiles "
        "its own. The last bits of a float reduction may then change from one call to the next.",
    )
    gemm_template: bool | None = _option(
        None,
        bool,
        "Always (True) or never (False) use the CPU's matmul template. Unset, `autotune` times it.",
    )
    pack_weights: bool = _option(
        False,
        bool,
        "In inference on the CPU, keep a packed copy of each linear layer's weights, and pack them "
        "again when they change. Faster for 33 to 512 rows, for twice the weights' memory.",
    )
    cuda_graphs: bool | None = _option(
        None,
        bool,
        "Replay every graph as a CUDA graph whose results the next call overwrites (True, set by "
        "`reduce-overhead`), or none (False). Unset, those that the host holds back are replayed.",
    )

    @staticmethod
    def of(mode: str | None, given: Mapping[str, Any] | None) -> "Options":
        """Raises `OptionError` on anything ill-typed, or unknown to us and to Inductor."""
        known = {option.name: option for option in fields(Options)}
        ours = {name: value for name, value in (given or {}).items() if name in known}
        others = {name: value for name, value in (given or {}).items() if name not in known}
        for name in others:
            if not inductor_options.is_inductors_option(name):
                names = [*known, *inductor_options.COUNTERPARTS]
                close = difflib.get_close_matches(str(name), names, n=1)
                advice = f"did you mean '{close[0]}'? " if close else ""
                raise OptionError(
                    f"unknown option {name!r}: {advice}the options are {', '.join(known)}"
                )
        for name, value in ours.items():
            if value is not known[name].default and not isinstance(
                value, known[name].metadata["kinds"]
            ):
                raise OptionError(
                    f"the option '{name}' cannot be {value!r}. {known[name].metadata['help']}"
                )
        settings: dict[str, Any] = {**_set_by(mode), **inductor_options.translated(others), **ours}
        options = Options(**settings)
        options._check_hints()
        options._check_plans()
        return replace(
            options, dump_dir=options.dump_dir or os.environ.get("MLIRFUSE_DUMP_DIR") or None
        )

    def _check_plans(self) -> None:
        for name, plan in (self.plans or {}).items():
            if not isinstance(name, str) or not isinstance(plan, str):
                raise OptionError(
                    f"plans maps a kernel's name to a plan's text, not {name!r} to {plan!r}"
                )

    def _check_hints(self) -> None:
        for name, sizes in (self.hints or {}).items():
            pairs = sizes.items() if isinstance(sizes, Mapping) else [(None, None)]
            if not all(
                type(axis) is int and type(size) is int and 0 < size < 1 << 62
                for axis, size in pairs
            ):
                example = f"{{{name!r}: {{0: 4096}}}}"
                raise OptionError(
                    f"hints give a positive size for an axis, as in {example}, not {sizes!r}"
                )
