"""Memory between pages that fault, so that a stray access kills the process."""

import ctypes
import mmap

import torch

_PROT_NONE = 0
_libc = ctypes.CDLL(None, use_errno=True)


def guarded_bytes(count, *, at_end=True, alignment=1):
    """A uint8 tensor whose storage touches the guard page after it, or else the one before it."""
    if not count:
        return torch.empty(0, dtype=torch.uint8)
    usable = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, usable + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for guard in (start, start + mmap.PAGESIZE + usable):
        if _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    skipped = (usable - count) // alignment * alignment if at_end else 0
    return torch.frombuffer(pages, dtype=torch.uint8, count=count, offset=mmap.PAGESIZE + skipped)


def guarded(tensor, *, at_end=True):
    """A copy of a tensor and its whole storage."""
    flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    memory = guarded_bytes(flat.nbytes, at_end=at_end).untyped_storage()
    copy = torch.empty(0, dtype=tensor.dtype).set_(memory).copy_(flat)
    return copy.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
