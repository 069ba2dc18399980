"""Times llama.cpp on a decoder of the size that docs/models.md has for the CPU.

It needs the package `gguf`, and `llama-bench` and `llama-quantize` on the PATH. Weights are random.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy

WIDTH, LAYERS, VOCABULARY, HEAD, POSITION = 1024, 8, 32000, 64, 1000
LAYER = {
    "attn_norm": (WIDTH,),
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (WIDTH // 4, WIDTH),
    "attn_v": (WIDTH // 4, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (4 * WIDTH, WIDTH),
    "ffn_up": (4 * WIDTH, WIDTH),
    "ffn_down": (WIDTH, 4 * WIDTH),
}
ENDS = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,), "output": (VOCABULARY, WIDTH)}


def write_model(path):
    writer, random = gguf.GGUFWriter(path, "llama"), numpy.random.default_rng(0)
    writer.add_context_length(2 * POSITION)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(4 * WIDTH)
    writer.add_head_count(WIDTH // HEAD)
    writer.add_head_count_kv(WIDTH // HEAD // 4)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("no_vocab")
    layers = {f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in LAYER.items()}
    for name, shape in (ENDS | layers).items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, "float32") * WIDTH**-0.5)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    with tempfile.TemporaryDirectory() as folder:
        plain, quantised = Path(folder, "f32.gguf"), Path(folder, "q4_0.gguf")
        write_model(plain)
        output_of("llama-quantize", "--pure", plain, quantised, "Q4_0")
        for model in (plain, quantised):
            settings = "-p", 0, "-n", 24, "-d", POSITION, "-t", threads, "-r", 3, "-o", "json"
            (result,) = json.loads(output_of("llama-bench", "-m", model, *settings))
            print(f"{model.stem}: {1e3 / result['avg_ts']:.1f} ms a token")


if __name__ == "__main__":
    main()
