"""The containers around a model's inputs and results, described with no reference to a class."""

import collections
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlirfuse.errors import InputError, LoadError
from mlirfuse.runtime.eager_graph import Slot
from mlirfuse.torch_private import SUPPORTED_NODES

Builder = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Nest:
    """A child is a nest, a `Slot` or a constant. `context` is pytree's, such as a dict's keys."""

    kind: str
    context: Any
    children: tuple[Any, ...]


def nest_of(spec: Any, leaves: Iterator[Any]) -> Any:
    """Of a pytree's `TreeSpec`."""
    if spec.is_leaf():
        return next(leaves)
    children = tuple(nest_of(child, leaves) for child in spec.children())
    if spec.type is collections.namedtuple:
        return Nest("namedtuple", (spec.context.__name__, spec.context._fields), children)
    return Nest(_name_of(spec.type), spec.context, children)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def flatten(nest: Any, value: Any, path: str, leaves: list[Any]) -> None:
    """Add the values of its slots to `leaves`. Raises `InputError` if it is of another form."""
    if type(nest) is Slot:
        leaves.append(value)
    elif type(nest) is Nest:
        for child, (key, item) in zip(nest.children, _items(nest, value, path), strict=True):
            flatten(child, item, f"{path}[{key!r}]", leaves)
    elif type(value) is not type(nest) or repr(value) != repr(nest):
        raise InputError(f"{path} was fixed at {nest!r} by the export, and cannot be {value!r}")


def _items(nest: Nest, value: Any, path: str) -> list[tuple[Any, Any]]:
    found = f"a {type(value).__name__}"
    if nest.kind == "dict":
        if isinstance(value, Mapping) and value.keys() == set(nest.context):
            return [(key, value[key]) for key in nest.context]
        found = list(value) if isinstance(value, Mapping) else found  # type: ignore[assignment]
        raise InputError(f"{path} must have the keys {nest.context}, not {found}")
    if nest.kind in ("tuple", "list", "namedtuple"):
        if isinstance(value, (tuple, list)) and len(value) == len(nest.children):
            return list(enumerate(value))
        found = str(len(value)) if isinstance(value, (tuple, list)) else found
        raise InputError(f"{path} must have {len(nest.children)} items, not {found}")
    if _name_of(type(value)) == nest.kind and type(value) in SUPPORTED_NODES:
        children, context = SUPPORTED_NODES[type(value)].flatten_fn(value)
        if context == nest.context and len(children) == len(nest.children):
            return list(enumerate(children))
        found = f"one of {context}"
    raise InputError(f"{path} must be a {nest.kind} of {nest.context}, not {found}")


class Fields(dict[str, Any]):
    """Stands in for a result whose class this process has not imported."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def builder(nest: Any) -> Builder:
    """A function from the values of the slots to the whole."""
    if type(nest) is Slot:
        return operator.itemgetter(nest.number)
    if type(nest) is not Nest:
        return lambda _: nest
    children, container = list(map(builder, nest.children)), _container(nest)
    return lambda values: container([child(values) for child in children])


def _container(nest: Nest) -> Builder:
    if nest.kind == "namedtuple":
        return collections.namedtuple(*nest.context)._make  # type: ignore[attr-defined]
    for kind, node in SUPPORTED_NODES.items():
        if _name_of(kind) == nest.kind:
            return lambda items: node.unflatten_fn(items, nest.context)
    names = nest.context if isinstance(nest.context, list) else []
    names = names[0] if names and isinstance(names[0], list) else names  # as a dataclass has them
    if len(names) != len(nest.children) or not all(isinstance(name, str) for name in names):
        raise LoadError(f"it gives a {nest.kind}: import that, and register it with pytree, first")
    return lambda items: Fields(zip(names, items, strict=True))
