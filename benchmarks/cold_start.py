"""Times the first call of three models with empty caches, with and without compile workers."""

import argparse
import concurrent.futures
import multiprocessing
import os
import tempfile
import time

import torch

MODELS = ("bert", "resnet", "mobilenet")


def model_and_input(name):
    import transformers

    if name == "bert":
        sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
        config = transformers.BertConfig(num_hidden_layers=4, **sizes)
        return transformers.BertModel(config), torch.randint(1000, (2, 64))
    if name == "resnet":
        sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
        model = transformers.ResNetModel(transformers.ResNetConfig(layer_type="basic", **sizes))
    else:
        model = transformers.MobileNetV2Model(transformers.MobileNetV2Config())
    return model, torch.randn(2, 3, 96, 96)


def first_call(name, trains, workers):
    os.environ["MLIRFUSE_COMPILE_WORKERS"] = str(workers)
    model, x = model_and_input(name)
    with tempfile.TemporaryDirectory() as cache, torch.set_grad_enabled(trains):
        os.environ["MLIRFUSE_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        start = time.perf_counter()
        result = torch.compile(model.train(trains), backend="mlirfuse")(x).last_hidden_state
        if trains:
            result.square().mean().backward()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 1])
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    for name in arguments.models:
        for task in "inference", "training":
            for workers in arguments.workers:
                with concurrent.futures.ProcessPoolExecutor(1, context) as process:
                    seconds = process.submit(first_call, name, task == "training", workers).result()
                print(f"{name:10} {task:10} {workers} workers {seconds:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
