"""Compiles a residual RMS norm, checks it against eager, times it and shows what was done."""

import statistics
import time

import torch

import mlirfuse


def residual_rms_norm(x, residual, weight):
    hidden = x + residual
    scale = torch.rsqrt(hidden.float().square().mean(-1, keepdim=True) + 1e-6)
    return (hidden * scale).to(x.dtype) * weight, hidden


def milliseconds(function, arguments, calls):
    def once():
        start = time.perf_counter()
        function(*arguments)
        if arguments[0].is_cuda:
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(calls))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = [torch.randn(shape, device=device) for shape in [(1024, 4096)] * 2 + [(4096,)]]
    compiled = torch.compile(residual_rms_norm, backend="mlirfuse", options={"strict": True})

    first_call = milliseconds(compiled, arguments, 1)
    torch.testing.assert_close(compiled(*arguments), residual_rms_norm(*arguments))
    print(f"The results on {device} match eager's. The first call took {first_call:.0f} ms.")
    print(f"eager    {milliseconds(residual_rms_norm, arguments, 25):7.2f} ms")
    print(f"mlirfuse {milliseconds(compiled, arguments, 25):7.2f} ms\n")
    print(mlirfuse.explain(residual_rms_norm, *arguments))


if __name__ == "__main__":
    main()
