"""Asks Dynamo why it ended a graph, compiled a function again, or gave a function up."""

import collections
import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from mlirfuse import torch_private
from mlirfuse.frontend.dynamo.sources import innermost_of_user
from mlirfuse.records import Interruption

_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+)_at_\d+")
# What Dynamo gives as the reason where only another backend has compiled the function.
_NO_RECOMPILE = re.compile("BACKEND_MATCH|Unable to find")


def of_current_graph() -> tuple[list[Interruption], list[Interruption]]:
    """The break that ends the graph, and the recompile that began it, where it has them."""
    translator = getattr(torch_private.tls, "current_tx", None)
    if translator is None:  # the graph is not Dynamo's
        return [], []
    ending, code = translator.output.compile_subgraph_reason, translator.f_code
    breaks = [_graph_break(ending)] if ending.graph_break else []
    guard = torch_private.get_metrics_context()._metrics.get("recompile_reason")
    if not guard or _NO_RECOMPILE.search(guard):
        return breaks, []
    # Such as "0/1: tensor 'x' size mismatch at index 0  # the line that made the guard".
    guard = re.sub(r"^\S+: |\s+#.*", "", guard.splitlines()[0])
    reason = f"{_function(code.co_name)} failed the guard: {guard}"
    return breaks, [Interruption(reason, code.co_filename, code.co_firstlineno)]


@contextlib.contextmanager
def all_graph_breaks() -> Iterator[list[Interruption]]:
    """Filled on leaving, also with the breaks that ended no graph, and so reached no backend."""
    breaks: list[Interruption] = []
    utils, compilations = torch_private._dynamo.utils, collections.deque[Any]()
    earlier = len(utils.graph_break_reasons)
    with mock.patch.object(utils, "_compilation_metrics", compilations):
        yield breaks
    breaks += map(_graph_break, utils.graph_break_reasons[earlier:])
    for failed in (compilation for compilation in compilations if compilation.fail_reason):
        reason = f"all of {_function(failed.co_name)} runs eagerly: {_summary(failed.fail_reason)}"
        file = failed.fail_user_frame_filename or failed.co_filename
        line = failed.fail_user_frame_lineno or failed.co_firstlineno
        breaks.append(Interruption(reason, file, line))


def _graph_break(ending: Any) -> Interruption:
    file, line = innermost_of_user([(frame.filename, frame.lineno) for frame in ending.user_stack])
    return Interruption(_summary(ending.reason), file or "", line)


def _summary(reason: str) -> str:
    """Without the hints and links that follow."""
    if reason.startswith("generic_jump"):
        return "Data-dependent branching. A tensor's value decides what runs next."
    title, explanation = reason.strip().partition("\n")[0], re.search("Explanation: (.*)", reason)
    return f"{title.rstrip('.')}. {explanation[1].strip()}" if explanation else title


def _function(name: str) -> str:
    return f"`{_RESUMED.sub(lambda resumed: resumed[1], name)}`"
