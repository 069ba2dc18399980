"""Generates text with a pretrained model and a static cache, compiled and in eager.

Needs `transformers`, and downloads the model from huggingface.co on first use.
"""

import argparse
import functools
import time

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is generating a token limited by memory?"
GROUP = 64  # weights that share a scale


class QuantizedLinear(torch.nn.Module):
    """Weights of 8 or 4 bits in plain PyTorch. Compiled, they are only unpacked in registers."""

    def __init__(self, linear, bits):
        super().__init__()
        groups, largest = linear.weight.detach().unflatten(1, (-1, GROUP)), 2 ** (bits - 1) - 1
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-8) / largest
        codes = (groups / scale).round().flatten(1).to(torch.int8)
        if bits == 4:
            codes = (codes[:, ::2] + 8).byte() | (codes[:, 1::2] + 8).byte() << 4
        self.bits, self.bias = bits, linear.bias
        self.codes, self.scale = torch.nn.Buffer(codes), torch.nn.Buffer(scale)

    def forward(self, x):
        if self.bits == 4:
            weight = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1).to(x.dtype) - 8
        else:
            weight = self.codes.to(x.dtype)
        return F.linear(x, (weight.unflatten(1, (-1, GROUP)) * self.scale).flatten(1), self.bias)


def quantize(module, bits):
    for name, child in module.named_children():
        if isinstance(child, torch.nn.Linear) and child.in_features % GROUP == 0:
            setattr(module, name, QuantizedLinear(child, bits))
        else:
            quantize(child, bits)


def compile_decoding(model):
    """The prompt runs once, and stays in eager. Each further token runs the same graph."""
    eager, compiled = model.forward, torch.compile(model.forward, backend="mlirfuse", dynamic=False)

    def forward(input_ids, **rest):
        return (compiled if input_ids.shape[1] == 1 else eager)(input_ids=input_ids, **rest)

    model.forward = functools.wraps(eager)(forward)


def generate(model, prompt, tokens, *, sample):
    """The new tokens, and how many of them came in a second."""
    torch.manual_seed(0)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    start = time.perf_counter()
    output = model.generate(
        **prompt, **lengths, do_sample=sample, cache_implementation="static", disable_compile=True
    )
    return output[0, -tokens:].tolist(), tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--bits", type=int, choices=[8, 4], help="quantise the linear layers")
    parser.add_argument("--greedy", action="store_true", help="do not sample")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    tokenizer, text = AutoTokenizer.from_pretrained(options.model), options.prompt
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)
    if options.bits:
        quantize(model, options.bits)
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").to(options.device)

    def run():
        """The first time pages the weights in, or compiles."""
        generate(model, prompt, options.tokens, sample=not options.greedy)
        return generate(model, prompt, options.tokens, sample=not options.greedy)

    expected, eager_speed = run()
    compile_decoding(model)
    tokens, speed = run()
    print(tokenizer.decode(tokens))
    print(f"\n{speed:.1f} tokens a second, and {eager_speed:.1f} in eager")
    print("The tokens are eager's." if tokens == expected else "The tokens differ from eager's.")


if __name__ == "__main__":
    main()
