"""The model in the stored samples. Run this to write the sample of a new version of the format."""

import collections
from pathlib import Path

import torch

import mlirfuse
from mlirfuse.runtime.exported.container import VERSION

Scores = collections.namedtuple("Scores", "probabilities total")


class Sample(torch.nn.Module):
    """Has a library call, a gather, a chain, half types, a branch and a buffer's update."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter((torch.arange(10 * 24).view(10, 24) % 7 - 3) / 4)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids, *, scale):
        self.calls += 1
        logits = (rows := self.table[ids] * scale) @ self.table.t()
        best = (rows @ self.table.repeat(103, 1).t()).amax(-1)
        total = torch.cond(scale > 0, lambda x: x.sum(), lambda x: x.amax(), (logits,))
        return {"scores": Scores(logits.softmax(-1), total), "half": best.half()}


if __name__ == "__main__":
    mlirfuse.export(
        Sample(),
        (torch.arange(1024) % 10,),
        Path(__file__).with_name(f"version-{VERSION}.mlirfuse"),
        kwargs={"scale": torch.tensor(0.5)},
        dynamic_shapes={"ids": {0: torch.export.Dim("count", min=3, max=8192)}, "scale": None},
        target="cpu:isa=portable,cores=2,cache=524288",
    )
