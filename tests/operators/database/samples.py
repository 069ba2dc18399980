"""What to run: the entries of the database, and a seeded choice of their inputs."""

import copy
import functools
import random
from dataclasses import dataclass

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_unflatten

# Dynamo cannot trace the wrapper that seeds a random operator, so the seed is set before each call.
database.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)

# The jiterator's entries are not ATen's.
ENTRIES = {op.full_name: op for op in database.op_db if not op.name.startswith("jiterator")}
DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f64": torch.float64,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "bool": torch.bool,
}
MODES = {
    "forward": "sample inputs, static shapes",
    "backward": "sample inputs, results and gradients",
    "dynamic": "sample inputs, through Dynamo with `dynamic=True`",
    "strided": "sample inputs, made non-contiguous",
    "reference": "reference inputs: extreme values, odd layouts and mixed dtypes",
    "dynamic-backward": "sample inputs, results and gradients with `dynamic=True`",
    "errors": "error inputs: the call must raise",
}


@dataclass(frozen=True)
class Task:
    entry: str
    dtype: str
    mode: str
    device: str = "cpu"
    samples: int | None = None  # all of them
    seed: int = 0

    @property
    def op(self):
        return ENTRIES[self.entry]

    @property
    def differentiates(self):
        return self.mode.endswith("backward")

    @property
    def is_dynamic(self):
        return self.mode.startswith("dynamic")

    @property
    def applies(self):
        op, dtype = self.op, DTYPES[self.dtype]
        if self.mode == "errors":
            return self.dtype == "f32" and op.error_inputs_func is not None
        if self.mode == "reference" and op.reference_inputs_func is None:
            return False
        if self.differentiates:
            differentiable = op.supports_autograd and dtype.is_floating_point
            return differentiable and dtype in op.supported_backward_dtypes(self.device)
        return dtype in op.supported_dtypes(self.device)


class Call:
    """A sample, as a function of its tensors alone."""

    def __init__(self, op, sample):
        self.op = op
        # A torch.Size is a leaf, as pytree would turn it into a tuple.
        self.leaves, self.structure = tree_flatten(
            ((sample.input, *sample.args), sample.kwargs), lambda x: isinstance(x, torch.Size)
        )
        self.places = [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        self.tensors = [self.leaves[place] for place in self.places]

    def __call__(self, *tensors):
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        arguments, keywords = tree_unflatten(leaves, self.structure)
        return self.op(*arguments, **keywords)

    def to(self, op):
        """The same arguments, for another function."""
        other = copy.copy(self)
        other.op = op
        return other

    @property
    def signature(self):
        """All that a static graph depends on: everything but the tensors' values."""
        return str(self.structure), *(
            (x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), x.requires_grad)
            if isinstance(x, torch.Tensor)
            else repr(x)
            for x in self.leaves
        )

    def __str__(self):
        shown = [
            f"<{str(x.dtype)[6:]}{list(x.shape)}{'' if x.is_contiguous() else x.stride()}>"
            if isinstance(x, torch.Tensor) and x.layout == torch.strided
            else x
            for x in self.leaves
        ]
        return str(tree_unflatten(shown, self.structure))[:300]


def calls(task):
    """The chosen samples, each with its number among all of the task's."""
    torch.manual_seed(task.seed)
    op = task.op
    if task.mode == "errors":
        samples = [error.sample_input for error in op.error_inputs(task.device)]
    else:
        source = op.reference_inputs if task.mode == "reference" else op.sample_inputs
        make = functools.partial(source, requires_grad=task.differentiates)
        samples = list(make(task.device, DTYPES[task.dtype]))
    chooser = random.Random(f"{task.seed} {task.entry} {task.dtype} {task.mode}")
    count = len(samples) if task.samples is None else min(task.samples, len(samples))
    for number in sorted(chooser.sample(range(len(samples)), count)):
        sample = samples[number].noncontiguous() if task.mode == "strided" else samples[number]
        yield number, Call(op.op, sample)
