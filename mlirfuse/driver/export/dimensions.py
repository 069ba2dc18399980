"""Describes an exported program's inputs, and the sizes that their dynamic dimensions may have."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import sympy
import torch
from torch import fx

from mlirfuse.errors import ExportError
from mlirfuse.frontend.importer.symbols import evaluator, sympy_of
from mlirfuse.runtime.artifact import SizeRange
from mlirfuse.runtime.exported.inputs import Condition, DynamicSize, Input, Inputs
from mlirfuse.size_function import SizeFunction
from mlirfuse.torch_private import (
    PythonPrinter,
    is_contiguous_or_false,
    is_non_overlapping_and_dense_or_false,
    keystr,
    tree_leaves_with_path,
)

Shape = Sequence[sympy.Expr]
_LONG = 1 << 62  # stands for a stride that depends on data


def describe_inputs(
    program: torch.export.ExportedProgram,
    given: Sequence[fx.Node],
    varying: Sequence[fx.Node],
    place: Callable[[torch.device], torch.device],
) -> tuple[Inputs, list[SizeRange]]:
    """`given` are all the placeholders, and `varying` those that are no constants."""
    values = [node.meta["val"] for node in varying]
    sizes = [v.shape if isinstance(v, torch.Tensor) else [v] for v in values]
    shapes = [list(map(sympy_of, own)) for own in sizes]
    sources = _sources(varying, shapes)
    symbols, names = list(sources), {str(symbol): s.name for symbol, s in sources.items()}

    def shown(text: str) -> str:
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    leaves = []
    for node, value, shape in zip(varying, values, shapes, strict=True):
        common = node.name, evaluator(shape, symbols), shown(str(shape))
        if isinstance(value, torch.Tensor):
            leaves.append(Input(*common, value.dtype, place(value.device), _order(node, value)))
        else:
            leaves.append(Input(*common))
    ranges = [
        _range(program, symbol, (sizes[s.input][s.dim].node.hint - s.offset) // s.scale)
        for symbol, s in sources.items()
    ]
    texts = [f"{s} >= {own.lowest}" for s, own in zip(symbols, ranges, strict=True)]
    texts += [
        f"{s} <= {own.highest}" for s, own in zip(symbols, ranges, strict=True) if own.highest
    ]
    texts += _guards(program, given, dict(zip(varying, shapes, strict=True)))
    conditions = [Condition(shown(t), predicate(t, symbols)) for t in dict.fromkeys(texts)]
    return Inputs(leaves, list(sources.values()), conditions), ranges


def _sources(nodes: Sequence[fx.Node], shapes: Sequence[Shape]) -> dict[sympy.Symbol, DynamicSize]:
    """Where a call tells the value of each symbol. One that is a size itself is read there."""
    found = []
    for number, (node, shape) in enumerate(zip(nodes, shapes, strict=True)):
        for dim, size in enumerate(shape):
            offset, term = size.as_coeff_Add()
            scale, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol and scale.is_Integer:
                name = f"{node.name}.shape[{dim}]" if _is_tensor(node) else node.name
                name = name if size.is_Symbol else str(symbol)
                source = DynamicSize(name, number, dim, int(scale), int(offset))
                found.append((not size.is_Symbol, symbol, source))
    sources: dict[sympy.Symbol, DynamicSize] = {}
    for _, symbol, source in sorted(found, key=lambda item: item[0]):
        sources.setdefault(symbol, source)
    for node, shape in zip(nodes, shapes, strict=True):
        if not all(size.free_symbols <= sources.keys() for size in shape):
            raise ExportError(f"the inputs do not tell the symbols in {node.name}'s shape {shape}")
    return sources


def _order(node: fx.Node, tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.layout != torch.strided or tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
        raise ExportError(f"the input {node.name} is not a plain dense tensor")
    return dimension_order(tensor)


def dimension_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """From the outermost in memory."""
    if is_contiguous_or_false(tensor) or not is_non_overlapping_and_dense_or_false(tensor):
        return tuple(range(tensor.dim()))
    strides = [n if isinstance(n, int) else n.node.hint or _LONG for n in tensor.stride()]
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))


def _range(program: torch.export.ExportedProgram, symbol: sympy.Symbol, hint: int) -> SizeRange:
    """Torch traces as if a size were at least 2, and lets the program run on smaller ones."""
    if (bounds := program.range_constraints.get(symbol)) is None:
        return SizeRange(hint, 0, None)
    lowest = int(bounds.lower) if bounds.lower > 2 else 0
    return SizeRange(hint, lowest, int(bounds.upper) if bounds.upper.is_Integer else None)


def _guards(
    program: torch.export.ExportedProgram, given: Sequence[fx.Node], shapes: Mapping[fx.Node, Shape]
) -> Iterator[str]:
    """What tracing assumed of the sizes. Torch has it as text about the model's arguments."""
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    args, kwargs = program.call_spec.in_spec.unflatten(given)
    spellings = {f"L['flat_args'][{number}]": node for number, node in enumerate(given)}
    for path, node in tree_leaves_with_path(dict(zip(names, args, strict=False)) | kwargs):
        spellings[own := f"L{keystr(path)}"] = node
        spellings.setdefault(re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", own), node)  # *args
    for guard in program._guards_code:
        for spelling in sorted(spellings, key=len, reverse=True):
            node = spellings[spelling]
            source = r"L(\['\w+'\])?" + re.escape(spelling[1:])  # perhaps inside **kwargs
            for dim, size in enumerate(shapes.get(node, ())):
                own = rf"{source}\.size\(\)\[{dim}\]" if _is_tensor(node) else source
                text = str(size) if size.is_Atom else f"({PythonPrinter().doprint(size)})"
                guard = re.sub(own, text, guard)
        if "L[" not in guard:
            yield guard
        elif not re.search("stride|storage_offset", guard):  # a call makes the layout fit
            raise ExportError(f"the program holds only if {guard}, which no call could check")


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta["val"], torch.Tensor)


def predicate(test: str, symbols: Sequence[sympy.Symbol]) -> SizeFunction:
    return SizeFunction(f"lambda {', '.join(map(str, symbols))}: ({test},)")
