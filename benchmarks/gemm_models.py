"""Check timm models on the CPU, with random weights and the matmul template forced on.

Their token mixing multiplies transposed operands, which a template that trusts a layout too early
misreads. A model passes if the template ran every matmul, and its error against float64 is at most
twice eager's, or a few ulp. It needs timm.
"""

import argparse
import copy
import sys

import torch
from gemm import DTYPES, Recorded

MODELS = {"resmlp_12_224": "f32", "volo_d1_224": "bf16"}
MATMULS = {f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm")}
ULPS = {"f32": 8, "bf16": 1}


def check(name, model, images, dtype):
    for parameter in model.parameters():
        # Layer scales, biases and some heads start at or near zero, which hides a wrong product.
        if parameter.squeeze().dim() == 1:
            parameter.add_(torch.rand_like(parameter) / 4)
        elif not parameter.any():
            parameter.normal_(std=0.02)
    model, images = model.eval().to(DTYPES[dtype]), images.to(DTYPES[dtype])
    truth = copy.deepcopy(model).double()(images.double())
    compiled = Recorded(model, gemm_template=True)
    ours, eager = ((run(images) - truth).norm() / truth.norm() for run in (compiled.call, model))
    missed = [f for graph in compiled.graphs for f in graph.fallbacks if f.op in MATMULS]
    allowed = max(2 * eager, ULPS[dtype] * torch.finfo(DTYPES[dtype]).eps)
    passed = bool(eager > 0 and ours <= allowed and compiled.templates and not missed)
    fused = sum(len(kernel.ops) > 1 for kernel in compiled.templates)
    print(
        f"{name} ({dtype}): {'ok' if passed else 'FAILED'}. Relative error {ours:.2e}, "
        f"eager's {eager:.2e}. {len(compiled.templates)} templates, {fused} with an epilogue, "
        f"{len(missed)} matmuls left to ATen.",
        flush=True,
    )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--batch", type=int, default=2)
    arguments = parser.parse_args()
    try:
        import timm
    except ImportError:
        parser.error("this needs timm: pip install timm")
    passed = []
    for name in [arguments.only] if arguments.only else MODELS:
        torch.compiler.reset()
        torch.manual_seed(0)
        model, images = timm.create_model(name), torch.randn(arguments.batch, 3, 224, 224)
        with torch.no_grad():
            passed.append(check(name, model, images, MODELS[name]))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
