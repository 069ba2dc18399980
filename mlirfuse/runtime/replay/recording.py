"""One CUDA graph of a compiled graph. Its results are copied out, so they stay valid."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirfuse import torch_private
from mlirfuse.runtime.device import reinterpreted
from mlirfuse.runtime.replay.capture import GraphPool
from mlirfuse.torch_private import _storage_id

Run = Callable[[list[Any]], Sequence[Any]]
# For fewer tensors, a launch for each takes the device less time than one for all.
FEWEST_COPIED_TOGETHER = 4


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
        # A replay lists its arguments, the copies of `storages`, and what `makers` make of those.
        self.storages: list[torch.Tensor] = []
        self.makers: list[tuple[int, Callable[[torch.Tensor], Any]]] = []
        self.results: list[int] = []
        self._describe(given, results)
        viewed = {*self.results, *(source for source, _ in self.makers)}
        self.kept = [number for number in viewed if number < len(arguments)]

    def _describe(self, arguments: list[Any], results: Sequence[Any]) -> None:
        """Each result must be the argument, or share the memory, that it does in a plain run."""
        tensors = [(n, a) for n, a in enumerate(arguments) if isinstance(a, torch.Tensor)]
        bases = {_storage_id(tensor): (number, tensor) for number, tensor in tensors}
        owners = {_storage_id(r): r for r in results if isinstance(r, torch.Tensor)}
        fresh = {key: result for key, result in owners.items() if key not in bases}
        self.storages += map(_borrowed_storage, fresh.values())
        copies = {key: len(arguments) + number for number, key in enumerate(fresh)}
        places = {id(tensor): number for number, tensor in tensors}
        for result in results:
            if id(result) not in places:
                place = places[id(result)] = len(arguments) + len(fresh) + len(self.makers)
                if not isinstance(result, torch.Tensor):
                    self.makers.append((-1, functools.partial(lambda value, _: value, result)))
                elif (key := _storage_id(result)) in bases:
                    self.makers.append((bases[key][0], _view(bases[key][1], result)))
                else:
                    self.makers.append((copies[key], _view(fresh[key], result, is_first=True)))
                    bases[key] = place, result
            self.results.append(places[id(result)])

    def replay(self, arguments: list[Any]) -> list[Any]:
        values: list[Any] = [None] * len(arguments)
        for number in self.kept:
            values[number] = arguments[number]
        with self.pool.lock:
            _copy(self.inputs, [arguments[number] for number in self.copied])
            self.graph.replay()
            arguments.clear()  # so that the results can take their memory
            _copy(copies := list(map(torch.empty_like, self.storages)), self.storages)
        values += copies
        for source, make in self.makers:
            values.append(make(values[source]))
        return [values[number] for number in self.results]


def _borrowed_storage(result: torch.Tensor) -> torch.Tensor:
    """All of its memory, which goes back to the pool for the other graphs to use as well."""
    storage = result.untyped_storage()
    borrowed = torch_private._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    return result.new_empty(0).set_(borrowed)


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    pairs = list(zip(targets, sources, strict=True))
    if len(pairs) < FEWEST_COPIED_TOGETHER:
        for target, source in pairs:
            target.copy_(source)
        return
    for dtype in {target.dtype for target in targets}:  # or each would get a launch
        alike = (pair for pair in pairs if pair[0].dtype == dtype)
        torch_private._foreach_copy_(*zip(*alike, strict=True))


def _view(
    base: torch.Tensor, view: torch.Tensor, *, is_first: bool = False
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes it of a tensor like `base`, or the first of a storage, which is no view to autograd."""
    if base.dtype != view.dtype:
        raise RuntimeError("a result views memory as another dtype")
    shape, strides, offset = tuple(view.shape), view.stride(), view.storage_offset()
    if is_first:
        return lambda storage: reinterpreted(storage, shape, strides, offset)
    offset -= base.storage_offset()
    return lambda tensor: tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
