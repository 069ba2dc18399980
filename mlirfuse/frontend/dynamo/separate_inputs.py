"""Has AOTAutograd trace every graph as though its inputs shared no memory."""

from contextlib import AbstractContextManager
from unittest import mock

from mlirfuse.torch_private import runtime_wrappers


def inputs_kept_separate() -> AbstractContextManager[object]:
    """AOTAutograd would merge the inputs that overlap in the first call into views of one base.

    No guard keeps their offsets, so a later call would read the wrong elements.
    """
    return mock.patch.object(runtime_wrappers, "compute_overlapping_inputs", lambda *_: set())
