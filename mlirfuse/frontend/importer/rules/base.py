"""What a rule is, and what it is given."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mlirfuse.frontend.importer.symbols import Size, SymbolTable
from mlirfuse.frontend.importer.terms import Term, TermBuilder, computation_type
from mlirfuse.ir.builders.tensors import Shape
from mlirfuse.sizes import Expr

aten, prims = torch.ops.aten, torch.ops.prims

# Marks in a node's `meta` that change how it is imported: a product with few rows, and a sum by
# indices that are in ascending order.
THIN, SORTED = MARKS = "thin", "sorted"


@dataclass(frozen=True)
class Site:
    """The operator being imported: its fake result and arguments, and the means to build."""

    builder: TermBuilder
    symbols: SymbolTable
    result: Any
    fake_arguments: Sequence[Any]
    passed_by_value: Callable[[Any], Term]  # a symbolic number, as a tensor with no dimensions
    marks: Container[str] = ()
    for_gpu: bool = False  # the kernels' target; `on_cpu` says whose rounding eager has

    @property
    def first_result(self) -> torch.Tensor:
        tensor: torch.Tensor = (
            self.result if isinstance(self.result, torch.Tensor) else self.result[0]
        )
        return tensor

    @property
    def shape(self) -> Shape:
        return self.symbols.shape(self.first_result)

    @property
    def dtype(self) -> torch.dtype:
        return self.first_result.dtype

    @property
    def on_cpu(self) -> bool:
        return self.first_result.device.type == "cpu"

    def size(self, size: Size) -> Expr:
        return self.symbols.size(size)

    def expected(self, size: Expr) -> int:
        """At the hints."""
        return size.evaluate([symbol.expected for symbol in self.symbols.symbols()])

    def term(self, operand: Any, dtype: torch.dtype) -> Term:
        """A tensor or a number, converted to `dtype`."""
        if isinstance(operand, (int, float)):
            return Term.constant(self.builder, operand, dtype)
        return (operand if isinstance(operand, Term) else self.passed_by_value(operand)).to(dtype)

    def computing(self, operand: Any, dtype: torch.dtype) -> Term:
        """Converted to `dtype`, and then widened for arithmetic."""
        return self.term(operand, dtype).to(computation_type(dtype))

    def index(self, value: Expr, shape: Shape = ()) -> Term:
        if value.constant is not None:
            return Term.constant(self.builder, value.constant, torch.int64)
        return Term(self.builder, self.builder.index(shape, value), torch.int64)


@dataclass(frozen=True)
class Case:
    """Some of an operator's calls. `holds` takes what a rule's `build` takes."""

    name: str
    holds: Callable[..., bool]


def _on_floats(site: Site, *_: Any, **__: Any) -> bool:
    values = site.first_result, *site.fake_arguments
    return any(
        v.is_floating_point()
        if isinstance(v, torch.Tensor)
        else isinstance(v, (float, torch.SymFloat))
        for v in values
    )


FLOATS = Case("floats", _on_floats)
INTEGERS = Case("integers", lambda site, *_, **__: not _on_floats(site))


@dataclass(frozen=True)
class Rule:
    """`build` takes the site and the operator's arguments, and gives a term or several.

    `objection` takes the fake arguments and says why they have to stay with ATen, if they do.
    A rule that is `only` for some calls leaves the others to torch-mlir.
    """

    build: Callable[..., Any]
    objection: Callable[..., str | None] | None = None
    is_view: bool = False
    reduces: bool = False
    only: Case | None = None
    is_foreign: bool = False  # whether it gives linalg that `fuse-normalize` has to rewrite


@dataclass
class Rules:
    """Keyed by an overload, or by a packet for all of its functional overloads."""

    table: dict[Any, Rule] = field(default_factory=dict)

    def of(
        self, *operators: Any, **traits: Any
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def register(build: Callable[..., Any]) -> Callable[..., Any]:
            self.table.update(dict.fromkeys(operators, Rule(build, **traits)))
            return build

        return register
