"""Keeps Python's cycle collector out of compiling and importing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Compiling makes many objects that live on, and walking them takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For imports. What they make joins the oldest generation unseen.

    Otherwise it would soon bring on a walk of all of torch's objects, of a tenth of a second.
    """
    if not gc.isenabled() or gc.get_freeze_count():  # the program has its own plans
        yield
        return
    gc.collect(1)  # or young garbage would wait for a full collection too
    with without_collections():
        yield
        gc.freeze()
        gc.unfreeze()
