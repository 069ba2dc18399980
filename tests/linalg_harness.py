"""Writes plain linalg, and runs it through our passes and the runtime."""

import torch
from harness import device_named, on
from torch_mlir import ir

from mlirfuse.driver.host_code import compile_host
from mlirfuse.driver.variants.kernel import FusedKernel
from mlirfuse.frontend.importer.terms import ELEMENT_TYPES
from mlirfuse.host_program import Convention
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.fields import attributes_of
from mlirfuse.ir.functions import functions_in
from mlirfuse.ir.torch_dialect import load_torch_dialects
from mlirfuse.ir.views.host import CONVENTION, host_of, read_host
from mlirfuse.ir.views.kernel_reader import kernels_in
from mlirfuse.ir.views.program import Input, Program
from mlirfuse.options import Options
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.runtime.artifact import Expected, RegionArtifact, Signature
from mlirfuse.runtime.region import CompiledRegion
from mlirfuse.sizes import symbol

TORCH_TYPES = {name: dtype for dtype, name in ELEMENT_TYPES.items() if dtype != torch.uint8}


def refuse(error, _):
    raise error


class Fused:
    """The one function of `text`, through `passes` and fusion. A call finds its symbols' values."""

    def __init__(self, text, device="cpu", passes="normalize"):
        self.device, place = device, device_named(device)
        with mlir_context() as context:
            load_torch_dialects(context)
            module = ir.Module.parse(text)
            Pipeline.parse(passes).run(module)
            self.text, self.program = str(module), Program(functions_in(module)[0])
            Pipeline.named("fusion").run(module)
            host, convention = host_of(module), Convention(len(self.program.symbols))
            host.op.attributes[CONVENTION] = ir.DictAttr.get(attributes_of(convention))
            kernels = [FusedKernel(f, place, Options(), None) for f in kernels_in(module)]
            program = read_host(host)
            code = compile_host(host, program.outline, place.target)
        arguments = dict(enumerate(self.program.arguments))
        self.tensors = {n: a for n, a in arguments.items() if isinstance(a, Input)}
        signature = Signature(
            lambda *sizes: sizes,
            {
                n: Expected(TORCH_TYPES[t.dtype], t.shape, t.strides)
                for n, t in self.tensors.items()
            },
            [TORCH_TYPES[output.value.dtype] for output in self.program.outputs],
        )
        own = [kernel.artifact for kernel in kernels]
        artifact = RegionArtifact("f", torch.device("cpu"), code, program, signature, own)
        self.region = CompiledRegion(artifact, kernels, place, None, refuse)

    def __call__(self, *arguments, indices=()):
        known = {
            extent: size
            for n, tensor in self.tensors.items()
            for extent, size in zip(tensor.shape, arguments[n].shape, strict=True)
        }
        found = [known[symbol(n).expr] for n in range(len(indices), len(self.program.symbols))]
        results = self.region.run(*indices, *found, *on(self.device, arguments))
        return tuple(result.cpu() for result in results)


def generic(ins, outs, body, reduced=""):
    """A function of one linalg.generic. An operand is like `("i, j", "?x4xf32")`.

    The body reads `%a`, `%b`, ... A result with a third item starts from that constant, and takes
    its dynamic sizes from the first input; otherwise its start is an argument.
    """
    operands = [*ins, *outs]
    names = [f"%t{n}" for n in range(len(operands))]
    types = [f"tensor<{operand[1]}>" for operand in operands]
    elements = [operand[1].rpartition("x")[2] for operand in operands]
    loops = sorted({c for operand in operands for c in operand[0] if c.isalpha()})
    arguments, setup = [], ""
    for name, kind, element, (indices, shape, *start) in zip(
        names, types, elements, operands, strict=True
    ):
        if not start:
            arguments.append(f"{name}: {kind}")
            continue
        sizes = []
        for loop, extent in zip(indices.split(", "), shape.split("x"), strict=False):
            if extent == "?":
                sizes.append(f"{name}{loop}")
                setup += (
                    f"{name}{loop}_ = arith.constant {ins[0][0].split(', ').index(loop)} : index\n"
                )
                setup += f"{name}{loop} = tensor.dim %t0, {name}{loop}_ : {types[0]}\n"
        setup += f"""{name}e = tensor.empty({", ".join(sizes)}) : {kind}
            {name}c = arith.constant {start[0]} : {element}
            {name} = linalg.fill ins({name}c : {element}) outs({name}e : {kind}) -> {kind}\n"""
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({operand[0]})>" for operand in operands)
    iterators = ", ".join('"reduction"' if loop in reduced else '"parallel"' for loop in loops)
    count, results = len(ins), ", ".join(f"%r{n}" for n in range(len(outs)))
    given = ", ".join(types[count:])
    return f"""func.func @f({", ".join(arguments)}) -> ({given}) {{
      {setup}
      {results} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}
          ins({", ".join(names[:count])} : {", ".join(types[:count])})
          outs({", ".join(names[count:])} : {given}) {{
        ^bb0({", ".join(f"%{'abcdef'[n]}: {element}" for n, element in enumerate(elements))}):
        {body}
      }} -> ({given})
      return {results} : {given}
    }}"""
