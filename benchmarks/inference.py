"""Times pretrained language models on the CPU at changing batch and sequence sizes.

Needs `transformers`, and downloads the models from huggingface.co on first use.
"""

import argparse
import collections
import time
from functools import partial

import torch
import transformers
from measurement import BACKENDS
from timing import Stopwatch

import mlirfuse

MODELS = {
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
}
COMPILED = {
    "inductor": BACKENDS["inductor"],
    "mlirfuse": BACKENDS["mlirfuse"],
    "max-autotune": {"backend": "mlirfuse", "mode": "max-autotune"},
}
SIZES = [(2, 24), (4, 64), (8, 37), (3, 200)]
# Of the largest output. Both backends add up in another order than eager does.
TOLERANCE = 1e-5


def runner(model):
    def run(tokens, mask):
        return model(input_ids=tokens, attention_mask=mask, use_cache=False)[0]

    run.__code__ = run.__code__.replace()  # Dynamo keeps its graphs there, for all backends
    return run


def batch(model, size):
    mask = torch.ones(size, dtype=torch.int64)
    mask[0, size[1] // 2 :] = 0
    return torch.randint(model.config.vocab_size, size), mask


@torch.no_grad()
def measure(name, stopwatch):
    torch.compiler.reset()
    model = MODELS[name].from_pretrained(name).eval()
    runs = {"eager": runner(model)}
    for backend, settings in COMPILED.items():
        runs[backend] = torch.compile(runner(model), dynamic=True, **settings)
        start = time.perf_counter()
        runs[backend](*batch(model, SIZES[0]))
        print(f"{name}: the first call of {backend} took {time.perf_counter() - start:.1f} s")
    for size in SIZES:
        calls = {
            backend: partial(run, *arguments)
            for arguments in [batch(model, size)]
            for backend, run in runs.items()
        }
        expected = calls["eager"]()
        errors = ((calls[ours]() - expected).abs().max() for ours in ("mlirfuse", "max-autotune"))
        error = max(errors) / expected.abs().max()
        assert error < TOLERANCE, f"{name} at {size} is off by {error:.1e}"
        times = stopwatch.median_microseconds(calls)
        print(
            f"    {size!s:10}",
            *(f"{b} {us / 1e3:7.2f} ms" for b, us in times.items()),
            f" error {error:.0e}",
        )
    report = mlirfuse.explain(runs["eager"], *batch(model, SIZES[0]), dynamic=True)
    print("    left to ATen:", dict(collections.Counter(f.op for f in report.fallbacks)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(MODELS))
    options = parser.parse_args()
    torch.manual_seed(0)
    for name in [options.only] if options.only else MODELS:
        measure(name, Stopwatch("cpu"))


if __name__ == "__main__":
    main()
