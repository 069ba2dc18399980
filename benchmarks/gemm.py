"""Time linear + GELU on the CPU: eager, mlirfuse's modes, its forced template, and Inductor.

Times are medians in microseconds, from interleaved rounds, after a check against float64.
`inductor` is max-autotune with freezing, which its CPU template needs, so its weights are packed
once and not at each call. `chose` is the side that mlirfuse's max-autotune kept.
"""

import argparse
import re
import sys
from functools import partial
from pathlib import Path

import torch
from timing import Stopwatch
from torch._inductor import config as inductor_config

from mlirfuse.driver.api import compile_in
from mlirfuse.driver.session import Session
from mlirfuse.options import Options
from mlirfuse.records import GraphRecord

# Tokens, input features, output features.
SIZES = {
    "default": [(128, 768, 3072), (2048, 768, 3072), (1576, 384, 1536)],
    "all": [
        (1, 768, 3072),
        (16, 768, 3072),
        (128, 768, 3072),
        (512, 768, 3072),
        (2048, 768, 3072),
        (1576, 384, 1536),
        (12544, 96, 384),
        (1024, 1024, 4096),
        (256, 4096, 11008),
    ],
}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
BACKENDS = ["eager", "default", "max-autotune", "template", "inductor"]
# A result is wrong if its error against float64 is this many times eager's.
ERROR_FACTOR = 4


class Recorded:
    """A module compiled by mlirfuse, with the records of what became of its matmuls."""

    def __init__(self, module, mode=None, **options):
        self.graphs = []
        options = Options.of(mode, {"strict": True, **options})
        session = Session(options, new_record=self._new_record, keeps_stages=False)
        self.call = compile_in(session, module, dynamic=False, fullgraph=False)

    def _new_record(self, kind):
        self.graphs.append(GraphRecord(kind))
        return self.graphs[-1]

    @property
    def templates(self):
        kernels = (k for graph in self.graphs for region in graph.regions for k in region.kernels)
        return [kernel for kernel in kernels if kernel.plan.startswith("gemm(")]


def parse_sizes(text):
    if text in SIZES:
        return SIZES[text]
    if not all(re.fullmatch(r"([1-9]\d*x){2}[1-9]\d*", size) for size in text.split(",")):
        raise argparse.ArgumentTypeError(f"'{text}' is not {', '.join(SIZES)} or like 512x768x3072")
    return [tuple(map(int, size.split("x"))) for size in text.split(",")]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes",
        type=parse_sizes,
        default="default",
        help="default, all, or TOKENSxINPUTSxOUTPUTS with commas",
    )
    parser.add_argument("--dtype", choices=DTYPES, help="only this one (default: both)")
    parser.add_argument("--no-inductor", action="store_true", help="spare its long compilations")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the table here")
    return parser.parse_args()


def measure(size, dtype, backends, stopwatch):
    """The cells of each backend, and the side that max-autotune chose."""
    torch.compiler.reset()
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(*size[1:]), torch.nn.GELU()).to(dtype).eval()
    x = torch.randn(size[:2], dtype=dtype)
    linear = torch.nn.functional.linear(*(t.double() for t in (x, *layer.parameters())))
    truth = torch.nn.functional.gelu(linear)
    allowed = ERROR_FACTOR * (layer(x) - truth).abs().max()
    tuned, forced = Recorded(layer, "max-autotune"), Recorded(layer, gemm_template=True)
    functions = {
        "eager": layer,
        "default": Recorded(layer).call,
        "max-autotune": tuned.call,
        "template": forced.call,
        "inductor": torch.compile(layer, mode="max-autotune", dynamic=False),
    }
    calls, cells = {}, {}
    for name in backends:
        try:
            with inductor_config.patch(freezing=name == "inductor"):
                is_right = (functions[name](x) - truth).abs().max() <= allowed
        except Exception as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            cells[name] = "failed"
            continue
        if is_right:
            calls[name] = partial(functions[name], x)
        else:
            cells[name] = "wrong"
    if not forced.templates:
        cells["template"] = "failed"
    times = {name: f"{us:,.0f}" for name, us in stopwatch.median_microseconds(calls).items()}
    return times | cells, "template" if tuned.templates else "ATen"


def main():
    arguments = parse_arguments()
    backends = BACKENDS[:-1] if arguments.no_inductor else BACKENDS
    stopwatch, has_failed = Stopwatch("cpu"), False
    threads, capability = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    lines = [
        f"Microseconds. {threads} threads, {capability}, torch {torch.__version__}.",
        "",
        f"| tokens x inputs x outputs | type | {' | '.join(backends)} | chose |",
        f"| --- | --- | {'--: | ' * len(backends)}--- |",
    ]
    print(*lines, sep="\n")
    for dtype in [arguments.dtype] if arguments.dtype else DTYPES:
        for size in arguments.sizes:
            with torch.no_grad():
                cells, side = measure(size, DTYPES[dtype], backends, stopwatch)
            row = [" x ".join(map(str, size)), dtype, *(cells[name] for name in backends), side]
            lines.append(f"| {' | '.join(row)} |")
            print(lines[-1], flush=True)
            has_failed |= any(cells[name] in ("failed", "wrong") for name in BACKENDS[1:-1])
            if arguments.markdown:  # after each row, so that a run cut short keeps what it has
                arguments.markdown.write_text("\n".join(lines) + "\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
