"""Exports pretrained models with mlirfuse, AOTInductor and ONNX, and serves them on the CPU.

    python benchmarks/deployment.py export FOLDER
    python benchmarks/deployment.py serve FOLDER

Each measurement has a process of its own, and each export starts with empty caches. Needs
`transformers`, `onnxscript`, `onnxruntime` and, for AOTInductor, a C++ compiler. Idle threads
spin, which counts as processor time unless OMP_WAIT_POLICY is `passive`.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
from timing import clocks, elapsed

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT": "google-bert/bert-base-uncased",
    "ResNet-18": "microsoft/resnet-18",
}
SUFFIXES = {"mlirfuse": "mlirfuse", "AOTInductor": "pt2", "ONNX Runtime": "onnx"}
TOKENS, PIXELS = (1, 128), (1, 3, 224, 224)
TIMED_SECONDS = 2
# Of the largest output. Each system adds up in another order than eager does.
TOLERANCE = 1e-4


class FirstResult(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def pretrained(name):
    import transformers  # which a process that serves must not have loaded

    torch.manual_seed(0)
    if name == "ResNet-18":
        model = transformers.AutoModelForImageClassification.from_pretrained(MODELS[name])
        return FirstResult(model).eval(), (torch.randn(PIXELS),)
    mask = torch.ones(TOKENS, dtype=torch.int64)
    mask[:, -8:] = 0
    model = transformers.AutoModel.from_pretrained(MODELS[name])
    return FirstResult(model).eval(), (torch.randint(1000, 20000, TOKENS), mask)


@torch.no_grad()
def export(name, system, path):
    model, inputs = pretrained(name)
    torch.save((inputs, model(*inputs)), path.with_suffix(".example"))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MLIRFUSE_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        start = clocks()
        if system == "mlirfuse":
            import mlirfuse

            mlirfuse.export(model, inputs, path)
        elif system == "AOTInductor":
            program = torch.export.export(model, inputs)
            torch._inductor.aoti_compile_and_package(program, package_path=str(path))
        else:
            torch.onnx.export(model, inputs, path, verbose=False)
        return elapsed(start)


def loaded(system, path):
    if system == "mlirfuse":
        import mlirfuse

        return mlirfuse.load(path)
    if system == "AOTInductor":
        return torch._inductor.aoti_load_package(str(path))
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    if os.environ.get("OMP_WAIT_POLICY") == "passive":
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, settings)
    names = [given.name for given in session.get_inputs()]

    def run(*inputs):
        arrays = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run


@torch.no_grad()
def serve(_, system, path):
    inputs, expected = torch.load(path.with_suffix(".example"))
    start = clocks()
    run = loaded(system, path)
    result = run(*inputs)
    first, calls = clocks() - start, []
    assert (result - expected).abs().max() <= TOLERANCE * expected.abs().max()
    while sum(call[1] for call in calls) < TIMED_SECONDS:
        start = clocks()
        run(*inputs)
        calls.append(clocks() - start)
    call = torch.stack(calls).median(0).values * 1e3
    figures = (f"first answer {a:.2f} s, then {b:.1f} ms" for a, b in zip(first, call, strict=True))
    return "{} on the clock; {} of processor time".format(*figures)


def main():
    steps = {"export": export, "serve": serve}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--systems", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    context = multiprocessing.get_context("spawn")
    for name in arguments.models:
        for system in arguments.systems:
            path = arguments.folder / f"{name}.{SUFFIXES[system]}"
            with concurrent.futures.ProcessPoolExecutor(1, context) as process:
                figures = process.submit(steps[arguments.step], name, system, path).result()
            print(f"{name:10} {system:13} {figures}", flush=True)


if __name__ == "__main__":
    main()
