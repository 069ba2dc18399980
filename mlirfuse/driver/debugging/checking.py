"""The `check` option: compares a region with ATen at each call."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse.errors import MismatchError
from mlirfuse.frontend.dynamo.sources import operator_name, user_line
from mlirfuse.frontend.partition.partitioner import Region

Run = Callable[..., tuple[torch.Tensor, ...]]

# As a share of a result's largest magnitude. Summing in another order stays well inside these.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-4}
_NARROW_ULPS = 2  # other types compute in float32, but a rounding on the way may fall differently
# Where a result cancels, as a sum of zero does, ATen's own error is the only scale there is.
_TIMES_ATENS_ERROR = 8


def checked(name: str, region: Region, size_count: int, run: Run, eager: Run, exact: Run) -> Run:
    """`run`, raising `MismatchError` if it differs from `eager`. `exact` computes in float64."""
    updated = [size_count + region.inputs.index(node.args[0]) for node in region.updates]

    def results_of(function: Run, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return [*function(*arguments), *(arguments[position] for position in updated)]

    def with_own_updates(arguments: Sequence[Any]) -> list[Any]:
        return [_copy(value) if n in updated else value for n, value in enumerate(arguments)]

    def run_and_compare(*arguments: Any) -> tuple[torch.Tensor, ...]:
        before = with_own_updates(arguments)
        expected = results_of(eager, with_own_updates(arguments))
        results = results_of(run, arguments)
        for number, node in enumerate((*region.outputs, *region.updates)):
            got, wanted = results[number], expected[number]
            wrong = _differences(got, wanted)
            if wrong.any() and got.dtype == torch.float64:  # nothing wider can judge these
                scale = max((_largest(value) for value in before if _is_float(value)), default=0)
                wrong &= ~got.isclose(wanted, rtol=0, atol=_TOLERANCES[got.dtype] * scale)
            elif wrong.any() and got.is_floating_point():
                with contextlib.suppress(RuntimeError):  # a bit cast has no wider form
                    truth = results_of(exact, list(map(_widened, before)))[number]
                    wrong &= ~_explained_by_rounding(got, wanted, truth)
            if wrong.any():
                file, line = user_line(node)
                index = tuple(wrong.nonzero()[0].tolist())
                raise MismatchError(
                    f"{name} differs from eager in the result of {operator_name(node)}"
                    f"{f' at {file}:{line}' if file else ''}: "
                    f"{int(wrong.sum())} of {wrong.numel()} elements, first at {list(index)}, "
                    f"which is {got[index].item()} and not {wanted[index].item()}"
                )
        return tuple(results[: len(region.outputs)])

    return run_and_compare


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _widened(value: Any) -> Any:
    return value.to(torch.float64, copy=True) if _is_float(value) else value


def _largest(values: torch.Tensor) -> float:
    return values.double().nan_to_num(0, 0, 0).abs().max().item() if values.numel() else 0.0


def _differences(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    if not got.is_floating_point():
        return got != wanted
    share = _TOLERANCES.get(got.dtype, _NARROW_ULPS * torch.finfo(got.dtype).eps)
    got, wanted = got.double(), wanted.double()
    return ~got.isclose(wanted, rtol=0, atol=share * _largest(wanted), equal_nan=True)


def _explained_by_rounding(
    got: torch.Tensor, wanted: torch.Tensor, truth: torch.Tensor
) -> torch.Tensor:
    allowed = _TIMES_ATENS_ERROR * _largest(wanted.double() - truth)
    return ((got.double() - truth).abs() <= allowed) & wanted.double().isfinite()
