"""One CUDA graph of a compiled graph. Its results are copied out, so they stay valid."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.runtime.device import reinterpreted
from mlirfuse.runtime.replay.capture import GraphPool

Run = Callable[[list[Any]], Sequence[Any]]


def storage_of(tensor: torch.Tensor) -> int:
    identity: int = torch_private._storage_id(tensor)
    return identity


class Recording:
    """The arguments at `copied` may lie anywhere. The others must lie where they do now."""

    def __init__(
        self, run: Run, arguments: list[Any], copied: Sequence[int], pool: GraphPool
    ) -> None:
        self.pool, self.copied, given = pool, copied, list(arguments)
        with pool.charged():
            with torch.inference_mode(False):
                self.inputs = [torch.empty_like(arguments[number]) for number in copied]
            for number, tensor in zip(copied, self.inputs, strict=True):
                given[number] = tensor
            self.graph, results = pool.capture(lambda: run(list(given)))
        self.storages: list[torch.Tensor] = []
        # A replay lists its arguments, the storages' copies, and then what `makers` make of those.
        self.makers: list[tuple[int, Callable[[torch.Tensor], Any]]] = []
        self._describe(given, results)

    def _describe(self, arguments: list[Any], results: Sequence[Any]) -> None:
        """Each result must be the argument, or share the memory, that it does in a plain run."""
        tensors = [(n, a) for n, a in enumerate(arguments) if isinstance(a, torch.Tensor)]
        given = {storage_of(tensor): (number, tensor) for number, tensor in tensors}
        owners = {storage_of(r): r for r in results if isinstance(r, torch.Tensor)}
        fresh = {key: result for key, result in owners.items() if key not in given}
        for result in fresh.values():
            length = result.untyped_storage().nbytes() // result.itemsize
            self.storages.append(reinterpreted(result, (length,), (1,), -result.storage_offset()))
        copies = {key: len(arguments) + number for number, key in enumerate(fresh)}
        places = {id(tensor): number for number, tensor in tensors}
        self.results = []
        for result in results:
            if id(result) not in places:
                place = places[id(result)] = len(arguments) + len(fresh) + len(self.makers)
                if not isinstance(result, torch.Tensor):
                    self.makers.append((0, lambda _, value=result: value))  # type: ignore[misc]
                elif (key := storage_of(result)) in given:
                    self.makers.append((given[key][0], _view(given[key][1], result)))
                else:
                    if result.dtype != fresh[key].dtype:
                        raise RuntimeError("results of two dtypes share their memory")
                    layout = result.shape, result.stride(), result.storage_offset()
                    self.makers.append((copies[key], functools.partial(_first_view, layout)))
                    given[key] = place, result
            self.results.append(places[id(result)])

    def replay(self, arguments: list[Any]) -> list[Any]:
        values = [*arguments, *map(torch.empty_like, self.storages)]
        copies = values[len(arguments) :]
        arguments.clear()
        with self.pool.lock:
            _copy(self.inputs, [values[number] for number in self.copied])
            self.graph.replay()
            _copy(copies, self.storages)
        for source, make in self.makers:
            values.append(make(values[source]))
        return [values[number] for number in self.results]


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """With one launch for each dtype."""
    if len(targets) == 1:
        targets[0].copy_(sources[0])
        return
    for dtype in {target.dtype for target in targets}:
        pairs = (pair for pair in zip(targets, sources, strict=True) if pair[0].dtype == dtype)
        torch_private._foreach_copy_(*zip(*pairs, strict=True))


def _first_view(layout: tuple[Any, ...], storage: torch.Tensor) -> torch.Tensor:
    """Autograd must not take it for a view."""
    return reinterpreted(storage, *layout)


def _view(base: torch.Tensor, view: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    if base.dtype != view.dtype:
        raise RuntimeError("a result views memory as another dtype")
    shape, strides, offset = (
        view.shape,
        view.stride(),
        view.storage_offset() - base.storage_offset(),
    )
    return lambda tensor: tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
