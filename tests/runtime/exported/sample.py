"""The model in the stored samples. Run this to write the sample of a new version of the format."""

import collections
from pathlib import Path

import torch

import mlirfuse
from mlirfuse.runtime.exported.container import VERSION

Scores = collections.namedtuple("Scores", "probabilities total")


class Sample(torch.nn.Module):
    """Has a library call, a gather, reductions, half types, a branch and a buffer's update."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter((torch.arange(10 * 24).view(10, 24) % 7 - 3) / 4)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids, *, scale):
        self.calls += 1
        logits = (self.table[ids] * scale) @ self.table.t()
        total = torch.cond(scale > 0, lambda x: x.sum(), lambda x: x.amax(), (logits,))
        return {"scores": Scores(logits.softmax(-1), total), "half": logits.half()}


if __name__ == "__main__":
    mlirfuse.export(
        Sample(),
        (torch.arange(6),),
        Path(__file__).with_name(f"version-{VERSION}.mlirfuse"),
        kwargs={"scale": torch.tensor(0.5)},
        dynamic_shapes={"ids": {0: torch.export.Dim("count", min=3, max=1 << 16)}, "scale": None},
        target="cpu:isa=portable,cores=2,cache=524288",
    )
