"""Keeps a matmul's weights in the order in which the CPU's template reads them, until they change.

A version counter misses writes through `.data`. Instead the weights' storage is made copy-on-write,
with no other owner. Any access that may write then ends that state, and copies nothing.
"""

import threading
import warnings
import weakref

import torch

from mlirfuse import torch_private

# For each storage, the packed copy of each of its views.
_packs: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, torch.Tensor]]
_packs, _lock = weakref.WeakKeyDictionary(), threading.Lock()


def in_panels(weights: torch.Tensor, width: int) -> torch.Tensor:
    """A matrix of depth by columns, as panels by depth by `width`."""
    panels = weights.detach().unflatten(1, (-1, width)).transpose(0, 1)
    return panels.clone(memory_format=torch.contiguous_format)


def packed(weights: torch.Tensor, width: int) -> torch.Tensor:
    """`in_panels`, from an earlier call if nothing can have written the weights since."""
    storage = weights.untyped_storage()
    view = weights.storage_offset(), weights.shape, weights.stride(), width
    with _lock:
        packs = _packs.setdefault(storage, {})
        if not torch_private._is_cow_tensor(weights):
            packs.clear()
        if view in packs:
            return packs[view]
        panels = in_panels(weights, width)
        if _watch(weights):
            packs[view] = panels
        return panels


def _watch(weights: torch.Tensor) -> bool:
    """False if NumPy, a mapped file or another process could write them behind torch's back."""
    if weights.untyped_storage().resizable() and not weights.is_shared():
        try:
            torch_private._lazy_clone(weights.detach())
        except RuntimeError:
            pass  # its memory has an owner outside torch
        else:
            return True
    message = "mlirfuse packs weights at every call, as they share memory. Clone them to avoid that"
    warnings.warn(message, stacklevel=1)
    return False
