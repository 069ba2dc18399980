"""Times the first call of long and of wide graphs, to show that compilation scales linearly.

Dynamo and AOTAutograd are left out: the graphs are traced straight to ATen.
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from mlirfuse.driver.graph import compile_graph
from mlirfuse.driver.session import Session
from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.options import Options

Graph = tuple[Callable[..., list[torch.Tensor]], list[torch.Tensor]]


def chain(ops: int) -> Graph:
    """Pointwise ops with constants that differ, so that no two kernels are equal."""

    def fn(x: torch.Tensor) -> list[torch.Tensor]:
        for step in range(ops // 2):
            x = (x + step).abs()
        return [x]

    return fn, [torch.randn(64, 64)]


def layers(ops: int) -> Graph:
    """Reductions along rows and along columns in turn, with a residual."""

    def fn(x: torch.Tensor) -> list[torch.Tensor]:
        for step in range(ops // 10):
            y = (x - x.amax(step % 2, keepdim=True)).abs() + step
            x = x * 0.5 + (y / (y.sum(step % 2, keepdim=True) + 1)).neg()
        return [x]

    return fn, [torch.randn(64, 64)]


def wide(ops: int) -> Graph:
    """An input and an output for every two ops, as in an optimiser's step."""

    def fn(scale: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [tensor * scale + step for step, tensor in enumerate(tensors)]

    return fn, [torch.randn(()), *(torch.randn(8 + n % 50) for n in range(ops // 2))]


def butterflies(ops: int) -> Graph:
    """Each stage reads the one before it at two places, as a Hadamard transform does."""

    def fn(x: torch.Tensor) -> list[torch.Tensor]:
        for stage in range(ops // 10):
            x = x.view(-1, 2, 1 << stage % 10)
            pair = [x[:, 0] + x[:, 1], x[:, 0] - x[:, 1]]
            x = torch.stack(pair, 1).view(-1) * (0.7 + stage * 1e-6)
        return [x]

    return fn, [torch.randn(1024)]


def reshapes(ops: int) -> Graph:
    """Transposes and reshapes in turn, whose divisions never cancel."""

    def fn(x: torch.Tensor) -> list[torch.Tensor]:
        for step in range(ops // 4):
            x = x.t().reshape(30, 77) + step
        return [x]

    return fn, [torch.randn(30, 77)]


def shuffles(ops: int) -> Graph:
    """Channel shuffles by groups that do not divide each other."""

    def fn(x: torch.Tensor) -> list[torch.Tensor]:
        for step in range(ops // 5):
            x = F.channel_shuffle(x, (2, 3, 5)[step % 3]) + step
        return [x]

    return fn, [torch.randn(2, 60, 7, 7)]


GRAPHS = {g.__name__: g for g in (chain, layers, wide, butterflies, reshapes, shuffles)}


def measure(name: str, ops: int) -> str:
    fn, inputs = GRAPHS[name](ops)
    module = make_fx(fn, decompositions(eager_random=False), tracing_mode="fake")(*inputs)
    start = time.process_time()
    compiled = compile_graph(module, Session(Options(strict=True)), "inference")
    fused = time.process_time()
    results = compiled(list(inputs))
    end = time.process_time()
    torch.testing.assert_close(list(results), fn(*inputs))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    each = (end - start) / ops * 1e3
    return f"{name:12}{ops:6}{fused - start:10.2f}{end - fused:11.2f}{each:9.2f}{peak:9}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MLIRFUSE_CACHE_DIR"] = cache
        os.environ["MLIRFUSE_COMPILE_WORKERS"] = "0"  # only this process's time is counted
        measure("layers", 10)  # loads LLVM and the dialects
        print("graph          ops  fusion s  kernels s    ms/op  peak MB")
        for ops in options.ops:
            for name in options.graphs:
                print(measure(name, ops), flush=True)


if __name__ == "__main__":
    main()
