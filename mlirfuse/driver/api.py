"""`mlirfuse.compile`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from mlirfuse.driver.backend import compile_captured
from mlirfuse.driver.session import Session
from mlirfuse.frontend.dynamo.hints import check_names
from mlirfuse.options import Options


def compile(
    fn: Callable[..., Any] | None = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    **options: Any,
) -> Any:
    """Compile a function or a module. Without `fn`, give a decorator.

    `dynamic` and `fullgraph` are `torch.compile`'s. With `hints`, `dynamic` defaults to true.
    Raises `OptionError` at once on an unknown mode or option.
    """
    settings = Options.of(mode, options)
    if fn is None:
        return functools.partial(
            compile, dynamic=dynamic, fullgraph=fullgraph, mode=mode, **options
        )
    return compile_in(Session(settings), fn, dynamic=dynamic, fullgraph=fullgraph)


def compile_in(
    session: Session, fn: Callable[..., Any], *, dynamic: bool | None, fullgraph: bool
) -> Any:
    if hints := session.options.hints:
        check_names(
            hints,
            inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters,
        )
        dynamic = True if dynamic is None else dynamic
    return torch.compile(fn, backend=_Backend(session), dynamic=dynamic, fullgraph=fullgraph)


class _Backend:
    """Dynamo reuses a function's graphs for an equal backend."""

    __name__ = "mlirfuse"

    def __init__(self, session: Session) -> None:
        self.session = session

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Backend) and self.session == other.session

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __call__(
        self, module: torch.fx.GraphModule, example_inputs: list[Any]
    ) -> Callable[..., Any]:
        return compile_captured(module, example_inputs, self.session, names_checked=True)
