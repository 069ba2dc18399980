"""Sweeps kernels over sizes or row widths, and plots the times beside the peers and the floor.

`sizes` compiles one dynamic function at the smallest size, and calls it at every larger one.
`widths` keeps the number of elements, and compiles each backend for each width.
"""

import argparse
import bisect
import itertools
import json
import types
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from measurement import BACKENDS, Call
from timing import Stopwatch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from workloads import layer_norm, softmax, total

WIDTHS = [8, 24, 63, 197, 768, 2049, 4096, 12288, 32768, 50257, 131072, 1 << 20]
ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 22}
# One block, or one thread, for the whole tensor: what splitting is measured against.
UNSPLIT = {
    "cuda": "reorder(0) merge(rows=0) vectorize(swept, 4) unroll(4) bind(lanes=1024)",
    "cpu": "reorder(0) merge(rows=0) vectorize(swept, 8) unroll(4) rfactor(levels=4)",
}
# Past this, a backend that doesn't split would take minutes.
SLOWEST_MICROSECONDS = 20_000


def column_sum(x):
    return x.sum(0)


# Each with the tensors of the input's size that it must move.
BY_SIZE = {"sum": (total, 1), "softmax": (softmax, 2)}
BY_WIDTH = {
    "softmax": (softmax, 2),
    "layer norm backward": (layer_norm, 3),
    "column sum": (column_sum, 1),
}


def compiled(function, backend, device, *, dynamic):
    if backend == "eager":
        return function
    fresh = types.FunctionType(function.__code__.replace(), function.__globals__)
    if backend == "unsplit":
        options = {"strict": True, "plans": {"*": UNSPLIT[device]}}
        return torch.compile(fresh, backend="mlirfuse", options=options, dynamic=dynamic)
    return torch.compile(fresh, dynamic=dynamic, **BACKENDS[backend])


def sweep_sizes(stopwatch, bandwidth, _):
    device, backends = stopwatch.device, ["eager", "inductor", "unsplit", "mlirfuse"]
    for name, (function, tensors) in BY_SIZE.items():
        functions = {b: compiled(function, b, device, dynamic=True) for b in backends}
        for power in range(4, 29, 2):
            x = torch.randn(1 << power, device=device)
            calls = {backend: partial(run, x) for backend, run in functions.items()}
            expected = function(x.double())
            for call in calls.values():
                call()
            error = (calls["mlirfuse"]() - expected).norm() / max(expected.norm(), x.norm() / 2**14)
            assert error < 1e-3, f"{name} of 2^{power} elements is off by {error:.1e}"
            times = stopwatch.median_microseconds(calls)
            functions = {
                b: run
                for b, run in functions.items()
                if b in ("eager", "mlirfuse") or times[b] < SLOWEST_MICROSECONDS
            }
            yield name, x.numel(), times | {"floor": tensors * x.nbytes / bandwidth}


def call_at_width(function, backend, inputs):
    """Layer norm's forward pass runs now, and the call is its backward pass."""
    run = compiled(function, backend, inputs[0].device.type, dynamic=False)
    if function is not layer_norm:
        return Call(run, inputs[:1], trains=False)
    *leaves, gradient = inputs
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    return partial(torch.autograd.grad, run(*leaves), leaves, gradient, retain_graph=True)


def share_device(lock):
    """Workers compile side by side, and take turns for all that is timed, Inductor's tuning too."""
    global device_lock
    device_lock, bench = lock, CachingAutotuner.bench

    def bench_alone(*arguments, **keywords):
        with lock:
            return bench(*arguments, **keywords)

    CachingAutotuner.bench = bench_alone
    torch._inductor.config.compile_threads = 1
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times


def measure_width(device, bandwidth, name, width):
    (function, tensors), shape = BY_WIDTH[name], (ELEMENTS[device] // width, width)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.compiler.reset()
    inputs = [torch.randn(s, device=device, dtype=dtype) for s in (shape, width, width, shape)]
    calls = {backend: call_at_width(function, backend, inputs) for backend in BACKENDS}
    results = {backend: call() for backend, call in calls.items() if backend != "eager"}
    with device_lock:
        for ours, eagers in zip(results["mlirfuse"], calls["eager"](), strict=True):
            error = (ours.float() - eagers.float()).norm() / eagers.float().norm()
            assert error < 1e-2, f"{name} at a width of {width} is off by {error:.1e}"
        times = Stopwatch(device).median_microseconds(calls)
    return name, width, times | {"floor": tensors * inputs[0].nbytes / bandwidth}


def sweep_widths(stopwatch, bandwidth, jobs):
    context, measure = get_context("spawn"), partial(measure_width, stopwatch.device, bandwidth)
    with ProcessPoolExecutor(jobs, context, share_device, (context.RLock(),)) as pool:
        points = [pool.submit(measure, *point) for point in itertools.product(BY_WIDTH, WIDTHS)]
        yield from (point.result() for point in as_completed(points))


def plot(results, path):
    import matplotlib.pyplot as plt

    styles = {
        "mlirfuse": {"color": "#0b57d0", "linewidth": 2.4, "marker": "o", "markersize": 4},
        "unsplit": {"color": "#7baaf7", "linestyle": "--"},
        "inductor": {"color": "#d93025"},
        "tuned": {"color": "#f29900"},
        "eager": {"color": "#5f6368"},
        "floor": {"color": "black", "linestyle": ":"},
    }
    curves = results["curves"]
    figure, panels = plt.subplots(
        1, len(curves), figsize=(4.2 * len(curves), 3.6), layout="constrained"
    )
    for panel, (name, points) in zip(panels, sorted(curves.items(), reverse=True), strict=True):
        for backend, style in styles.items():
            if known := [(size, times[backend]) for size, times in points if backend in times]:
                panel.plot(*zip(*known, strict=True), label=backend, **style)
        panel.set_xscale("log", base=2)
        fastest = min(times["mlirfuse"] for _, times in points)
        panel.set(yscale="log", title=name, xlabel=results["axis"], ylabel="microseconds")
        panel.set_ylim(bottom=fastest / 2)
        panel.grid(alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle(results["machine"], fontsize="medium")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["sizes", "widths"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--plot", type=Path, help="write a picture, and the figures beside it")
    options = parser.parse_args()
    stopwatch, curves = Stopwatch(options.device), {}
    on_gpu = options.device == "cuda"
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads"
    axis = "elements" if options.kind == "sizes" else "row width"
    results = {"machine": f"{machine}, torch {torch.__version__}", "axis": axis, "curves": curves}
    sweep = sweep_sizes if options.kind == "sizes" else sweep_widths
    for name, size, times in sweep(stopwatch, stopwatch.copy_bytes_per_microsecond(), options.jobs):
        bisect.insort(curves.setdefault(name, []), (size, times))
        print(f"{name:20}{size:>10}", *(f"{b} {us:8.1f}" for b, us in times.items()), flush=True)
        if options.plot:  # after each point, so that a run cut short keeps what it has
            options.plot.with_suffix(".json").write_text(json.dumps(results))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
