"""Time a training step of four models on CUDA, and measure its peak memory.

A step is a forward and a backward pass under bfloat16 autocast, with random weights. Its time is
the host's, until the device is done. The models compile side by side from empty caches, which
lengthens their first calls, and are then timed one at a time. `error` is the gradients' relative
distance from those of a float32 step. Needs timm and transformers.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import partial

import torch
import torch.nn.functional as F
from timing import Stopwatch
from torch.nn.utils import parameters_to_vector


def classifier(name, side):
    import timm

    model = timm.create_model(name).to(memory_format=torch.channels_last)
    images = torch.randn(128, side, side, 3).permute(0, 3, 1, 2)
    classes = torch.randint(model.num_classes, (len(images),))
    return model, lambda run: F.cross_entropy(run(images), classes)


def text_model(kind, head, shape, **sizes):
    import transformers

    model = getattr(transformers, kind + head)(getattr(transformers, f"{kind}Config")(**sizes))
    words = torch.randint(model.config.vocab_size, shape)
    return model, lambda run: run(words, labels=words).loss


LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4, "use_cache": False}
MODELS = {
    "dm_nfnet_f0": partial(classifier, "dm_nfnet_f0", 192),
    "resnet50": partial(classifier, "resnet50", 224),
    "llama": partial(text_model, "Llama", "ForCausalLM", (8, 2048), **LLAMA),
    "bert": partial(text_model, "Bert", "ForMaskedLM", (32, 512)),
}


def step(model, run, loss_of, dtype=torch.bfloat16):
    model.zero_grad()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        loss = loss_of(run)
    loss.backward()


def gradient(model):
    return parameters_to_vector(p.grad.contiguous() for p in model.parameters()).cpu()


def peak_mib(model, call):
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() >> 20


def kernel_table(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    rows = (f"{k.device_time_total:9.0f} us {k.count:4} x {k.key[:90]}" for k in kernels[:40])
    return "\n".join([f"{sum(k.device_time_total for k in kernels):9.0f} us in all", *rows])


def measure(name, options, all_compiled, alone):
    try:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model, loss_of = MODELS[name]()
        with alone:
            step(model.train(), model, loss_of, torch.float32)
            exact, calls, notes = gradient(model), {}, {}
            torch.cuda.empty_cache()
        for backend in options.backends:
            run = model if backend == "eager" else torch.compile(model, backend=backend)
            calls[backend], began = partial(step, model, run, loss_of), time.perf_counter()
            calls[backend]()
            seconds, error = (
                time.perf_counter() - began,
                (gradient(model) - exact).norm() / exact.norm(),
            )
            notes[backend] = f"first call {seconds:5.1f} s, error {error:.1e}"
            torch.cuda.empty_cache()
    finally:
        all_compiled.wait()
    with alone:
        times = Stopwatch("cuda").median_microseconds(calls, on_host=True)
        for backend, call in calls.items():
            figures = f"{times[backend] / 1e3:6.1f} ms, peak {peak_mib(model, call):6} MiB"
            print(f"{name:12} {backend:9} {figures}, {notes[backend]}", flush=True)
            if options.kernels and backend != "eager":
                print(kernel_table(call), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--backends", nargs="+", default=["eager", "inductor", "mlirfuse"])
    parser.add_argument("--kernels", action="store_true", help="also list the slowest kernels")
    options, processes = parser.parse_args(), multiprocessing.get_context("spawn")
    shared = options, processes.Barrier(len(options.only)), processes.Lock()
    with tempfile.TemporaryDirectory() as caches:
        for tool in ("TORCHINDUCTOR", "TRITON", "MLIRFUSE"):
            os.environ[f"{tool}_CACHE_DIR"] = f"{caches}/{tool}"
        workers = [processes.Process(target=measure, args=(n, *shared)) for n in options.only]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    return any(worker.exitcode for worker in workers)


if __name__ == "__main__":
    raise SystemExit(main())
