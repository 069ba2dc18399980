"""PyTorch leaves open which of several equal elements a ranking names. We name the first."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

OPEN_TIES = {"sort", "topk", "kthvalue"}


def _sort(x, dim=-1, descending=False, **_):
    return aten.sort.stable(x, stable=True, dim=dim, descending=descending)


def _topk(x, count, dim=-1, largest=True, *_):
    return tuple(t.narrow(dim, 0, count).contiguous() for t in _sort(x, dim, largest))


def _kthvalue(x, rank, dim=-1, keepdim=False):
    picked = (t.narrow(dim, rank - 1, 1) for t in _sort(x, dim))
    return tuple((t if keepdim else t.squeeze(dim)).contiguous() for t in picked)


_STABLE = {
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.topk.default: _topk,
    aten.kthvalue.default: _kthvalue,
}


class StableTies(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _STABLE.get(func, func)(*args, **(kwargs or {}))
