"""Times the first call of pretrained MiniLM under `torch.compile`, in a new process for each.

The caches are kept in FOLDER, so the first run on an empty one is cold and later ones are warm.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
from pathlib import Path

import torch
from timing import clocks, elapsed

MODEL, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", (2, 64)


def first_call(backend, trains):
    import transformers

    model = transformers.AutoModel.from_pretrained(MODEL).train(trains)
    tokens, start = torch.randint(1000, 20000, TOKENS), clocks()
    with torch.set_grad_enabled(trains):
        result = torch.compile(model, backend=backend)(tokens).last_hidden_state
        if trains:
            result.square().mean().backward()
    return elapsed(start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backends", nargs="+", default=["inductor", "mlirfuse"])
    arguments = parser.parse_args()
    for name in "MLIRFUSE", "TORCHINDUCTOR":
        os.environ[f"{name}_CACHE_DIR"] = str(arguments.folder / name.lower())
    for task in "inference", "training":
        for backend in arguments.backends:
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as process:
                seconds = process.submit(first_call, backend, task == "training").result()
            print(f"{task:10} {backend:10} {seconds}", flush=True)


if __name__ == "__main__":
    main()
