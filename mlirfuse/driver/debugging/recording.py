"""Decides who hears what was done to a graph: the session, a dump folder, torch's trace."""

import functools
from collections.abc import Callable

from mlirfuse.driver.session import Session
from mlirfuse.dumps import DumpWriter
from mlirfuse.frontend.dynamo.interruptions import of_current_graph
from mlirfuse.records import GraphRecord, stages_of
from mlirfuse.torch_private import CompileContext, LazyTraceHandler, trace_log, trace_structured

Listener = Callable[[GraphRecord], None]


def is_recorded(session: Session) -> bool:
    return bool(session.new_record or session.options.dump_dir is not None or _is_traced())


def _is_traced() -> bool:
    """Torch has removed this handler by now, unless TORCH_TRACE is set."""
    return any(isinstance(handler, LazyTraceHandler) for handler in trace_log.handlers)


def open_record(session: Session, kind: str) -> GraphRecord | None:
    """None if nobody listens, and then no stage is ever printed."""
    listeners: list[Listener] = []
    if session.options.dump_dir is not None:
        listeners.append(DumpWriter(session.options.dump_dir))
    if _is_traced():
        listeners.append(_TraceWriter())
    if not listeners and session.new_record is None:
        return None
    record = (session.new_record or GraphRecord)(kind)
    if kind in ("forward", "inference"):
        record.graph_breaks, record.recompiles = of_current_graph()
    record.changed = functools.partial(_tell, [record.changed, *listeners])
    return record


def _tell(listeners: list[Listener], record: GraphRecord) -> None:
    for listener in listeners:
        listener(record)


class _TraceWriter:
    """Kernels compile after torch's compilation has ended, and are filed under it all the same."""

    def __init__(self) -> None:
        self._compile_id = CompileContext.current_compile_id()
        self._written: set[str] = set()

    def __call__(self, record: GraphRecord) -> None:
        for owners, stage in stages_of(record):
            name = "_".join(("mlirfuse", record.name, *owners, stage.name))
            if name not in self._written:
                self._written.add(name)
                trace_structured(
                    "artifact",
                    metadata_fn=functools.partial(dict, name=name, encoding="string"),
                    payload_fn=functools.partial(str, stage.text),
                    compile_id=self._compile_id,
                )
