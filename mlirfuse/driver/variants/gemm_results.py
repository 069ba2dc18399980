"""What becomes of a matmul's product: it is the result, or a region's one kernel reads it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch_mlir import ir

from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.driver.variants.region import CompiledRegion, Outputs
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.views.host import Allocation, Call
from mlirfuse.ir.views.kernel_reader import kernels_in, read_kernel
from mlirfuse.passes.scheduling.gemm_kernel import Epilogue, as_epilogue, plain_store
from mlirfuse.sizes import ONE, dense_strides, evaluated, expr


@dataclass(frozen=True)
class Layouts:
    """The epilogue's symbols, and the shape, strides and type of each result."""

    symbols: Sequence[int]
    results: Sequence[tuple[Sequence[int], Sequence[int], torch.dtype]]


class Results(ABC):
    """`arguments` are what a call passes after the matmul's operands."""

    epilogue: Epilogue

    @abstractmethod
    def key(self, arguments: Sequence[Any]) -> Hashable:
        """All of the arguments that `layouts` depends on."""

    @abstractmethod
    def layouts(self, shape: Sequence[int], arguments: Sequence[Any]) -> Layouts | None:
        """For a product of this shape. None if the epilogue would misread the arguments."""

    @abstractmethod
    def slots(self, arguments: Sequence[Any], results: Outputs) -> tuple[list[Any], list[int]]:
        """The epilogue's parameters, and its buffers' addresses."""

    @abstractmethod
    def from_product(self, product: torch.Tensor, arguments: Sequence[Any]) -> Outputs:
        """The results, without the template."""


class PlainProduct(Results):
    def __init__(self, element: str, dtype: torch.dtype) -> None:
        self.epilogue, self.dtype = plain_store(element), dtype

    def key(self, arguments: Sequence[Any]) -> Hashable:
        return None

    def layouts(self, shape: Sequence[int], arguments: Sequence[Any]) -> Layouts:
        strides = [stride.evaluate(()) for stride in dense_strides([expr(n) for n in shape])]
        return Layouts((1, *shape)[-3:], [(tuple(shape), tuple(strides), self.dtype)])

    def slots(self, arguments: Sequence[Any], results: Outputs) -> tuple[list[Any], list[int]]:
        return [], [results[0].data_ptr()]

    def from_product(self, product: torch.Tensor, arguments: Sequence[Any]) -> Outputs:
        return (product,)


class FusedRegion(Results):
    """The arguments are the region's own, with None for its input number `position`."""

    def __init__(
        self, region: CompiledRegion, call: Call, position: int, epilogue: Epilogue
    ) -> None:
        self.region, self.epilogue, self.signature = region, epilogue, region.signature
        self.kernel: FusedKernel = region.kernels[call.kernel]
        first, results = self.signature.size_count, region.program.results
        self.position = first + position
        self.tensors = {first + n: t for n, t in self.signature.tensors.items() if n != position}
        made = {s.value: s for s in region.program.steps if isinstance(s, Allocation)}
        self.allocations = [made[value] for value in results]
        # Numbered through the arguments and on through the results.
        count = region.program.argument_count
        places = [
            first + (value if value < count else count + results.index(value))
            for value in call.values
            if value != position
        ]
        self.scalars, self.buffers = (
            places[: len(self.kernel.scalars)],
            places[len(self.kernel.scalars) :],
        )

    @staticmethod
    def of(region: CompiledRegion, position: int) -> "FusedRegion | None":
        """None unless the region is one kernel that updates nothing and can be the epilogue."""
        program = region.program
        calls = [step for step in program.steps if isinstance(step, Call)]
        made = {step.value for step in program.steps if isinstance(step, Allocation)}
        if len(calls) != 1 or position not in calls[0].values or made != set(program.results):
            return None
        with mlir_context():
            module = ir.Module.parse(region.kernels[calls[0].kernel].source)
            kernel = read_kernel(*kernels_in(module))
        buffers = dict(zip(calls[0].values[len(kernel.parameters) :], kernel.buffers, strict=True))
        shape, strides = (product := region.signature.tensors[position]).shape, product.strides
        layout = zip(shape, strides, dense_strides(shape), strict=True)
        is_dense = all(extent == 1 or stride == dense for extent, stride, dense in layout)
        fresh = {buffer for value, buffer in buffers.items() if value in made}
        if not is_dense or any(store.buffer not in fresh for store in kernel.stores):
            return None
        batched = (ONE, *shape)[-3:]
        epilogue = as_epilogue(
            kernel, buffers[position], batched, calls[0].symbols, program.symbol_count
        )
        return None if epilogue is None else FusedRegion(region, calls[0], position, epilogue)

    def key(self, arguments: Sequence[Any]) -> Hashable:
        sizes = arguments[: self.signature.size_count]
        return *sizes, *[(arguments[n].stride(), arguments[n].dtype) for n in self.tensors]

    def layouts(self, shape: Sequence[int], arguments: Sequence[Any]) -> Layouts | None:
        sizes = arguments[: self.signature.size_count]
        if self.signature.has_an_empty_tensor(sizes):
            return None
        symbols = self.region.symbols_at(sizes)
        if not all(expected.fits(arguments[n], symbols) for n, expected in self.tensors.items()):
            return None
        typed = zip(self.allocations, self.signature.result_dtypes, strict=True)
        made = [(evaluated(a.shape, symbols), evaluated(a.strides, symbols), t) for a, t in typed]
        return Layouts(symbols, made)

    def slots(self, arguments: Sequence[Any], results: Outputs) -> tuple[list[Any], list[int]]:
        values = (*arguments, *results)
        return [values[n] for n in self.scalars], [values[n].data_ptr() for n in self.buffers]

    def from_product(self, product: torch.Tensor, arguments: Sequence[Any]) -> Outputs:
        before, after = arguments[: self.position], arguments[self.position + 1 :]
        return self.region.run(*before, product, *after)
