"""Measures one workload on several backends: compile it, check it against float64, time it."""

import time
import types
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity, profile

OURS = "mlirfuse"

# The arguments of torch.compile for each backend.
BACKENDS = {
    "eager": None,
    "inductor": {"backend": "inductor"},
    "tuned": {"backend": "inductor", "mode": "max-autotune-no-cudagraphs"},
    OURS: {"backend": OURS, "options": {"strict": True}},
}

# This check keeps a wrong kernel out of the table; the tests hold the numerical contract. The
# bound leaves room for Inductor, whose sums are less exact than eager's.
TIMES_EAGER_ERROR = 4
LEAST_ERROR_ALLOWED = 1e-4

# Operators that only allocate, or only make a view.
# fmt: off
FREE_OPERATORS = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_",
    "view", "_unsafe_view", "_reshape_alias", "as_strided", "alias", "detach", "expand", "permute",
    "t", "transpose", "squeeze", "unsqueeze", "slice", "select", "resolve_conj", "resolve_neg",
}
# fmt: on


@dataclass
class Row:
    """The figures of one workload. Each dict is keyed by backend."""

    floor_us: float
    microseconds: dict = field(default_factory=dict)
    first_call_seconds: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)
    left_to_aten: list = field(default_factory=list)
    # The faster peer's time over ours: above 1, we are ahead.
    ratio: float | None = None


class Call:
    """A function bound to its inputs. Calling it gives the outputs, then any gradients."""

    def __init__(self, function, inputs, trains):
        self._function = function
        self._inputs = [x.detach().requires_grad_(trains and x.is_floating_point()) for x in inputs]
        self._parameters = [x for x in self._inputs if x.requires_grad]
        self._output_gradient = None

    def __call__(self):
        output = self._function(*self._inputs)
        if not self._parameters:
            return list(output) if isinstance(output, tuple) else [output]
        if self._output_gradient is None:
            self._output_gradient = _gradient_for(output)
        return [output, *torch.autograd.grad(output, self._parameters, self._output_gradient)]


def measure(workload, backends, stopwatch, bytes_per_microsecond):
    torch.compiler.reset()
    torch.manual_seed(0)
    device = stopwatch.device
    inputs = make_inputs(workload, getattr(workload, device), device)
    widened = [x.double() if x.is_floating_point() else x for x in inputs]
    truth = Call(workload.function, widened, workload.trains)()
    eager = Call(workload.function, inputs, workload.trains)()
    allowed = max(TIMES_EAGER_ERROR * _error(eager, truth, workload), LEAST_ERROR_ALLOWED)
    row = Row(_least_bytes(inputs, eager, workload.trains) / bytes_per_microsecond)

    calls = {}
    for backend in backends:
        began = time.perf_counter()
        try:
            call = Call(compiled(workload, backend, device), inputs, workload.trains)
            results = call()
            row.first_call_seconds[backend] = time.perf_counter() - began
            error = row.errors[backend] = _error(results, truth, workload)
        except Exception as failure:  # one backend's failure must not cost the whole table
            row.failures[backend] = f"{type(failure).__name__}: {failure}".splitlines()[0]
            continue
        if error <= allowed:
            calls[backend] = call
        else:
            row.failures[backend] = f"wrong by {error:.1e}, where {allowed:.1e} is allowed"

    row.microseconds = stopwatch.median_microseconds(calls, on_host=workload.is_tiny)
    if OURS in calls:
        row.left_to_aten = _aten_operators(calls[OURS])
        # A tiny call is mostly torch.compile's own overhead, which no backend can shed.
        peers = set(calls) - {OURS} - ({"eager"} if workload.is_tiny else set())
        if peers:
            row.ratio = min(row.microseconds[peer] for peer in peers) / row.microseconds[OURS]
    return row


def make_inputs(workload, sizes, device):
    dtype = workload.dtype or {"cuda": torch.bfloat16, "cpu": torch.float32}[device]

    def draw(*shape):
        # Off centre: the relative error of a sum that cancels to nothing says little.
        return torch.empty(shape, dtype=dtype, device=device).normal_(mean=0.25)

    return workload.inputs(draw, *sizes)


def compiled(workload, backend, device):
    function = workload.function
    if BACKENDS[backend] is None:
        return function
    # Dynamo hangs its cache on the code object, so each backend gets a fresh one.
    fresh = types.FunctionType(function.__code__.replace(), function.__globals__)
    run = torch.compile(fresh, dynamic=workload.first_seen is not None, **BACKENDS[backend])
    if workload.first_seen:
        Call(run, make_inputs(workload, workload.first_seen, device), workload.trains)()
    return run


def _gradient_for(output):
    """The same numbers whatever the dtype, in the output's own layout, as a next layer gives."""
    generator = torch.Generator(output.device).manual_seed(1)
    values = torch.randn(output.shape, generator=generator, device=output.device).bfloat16()
    return torch.empty_like(output).copy_(values)


def _error(results, truth, workload):
    """The largest relative error of any result, in the 2-norm. NaN if any is."""
    summary = workload.summary or (lambda tensor: tensor)
    errors = []
    for result, exact in zip(results, truth, strict=True):
        if result.shape != exact.shape:
            raise ValueError(f"a result has shape {result.shape}, not {exact.shape}")
        got, wanted = summary(result.detach().double()), summary(exact.detach().double())
        errors.append(torch.dist(got, wanted) / wanted.norm().clamp_min(1e-30))
    return torch.stack(errors).max().item()


def _least_bytes(inputs, results, trains):
    """Each input read and each result written once. Backward rereads x, and reads a gradient."""
    backward = inputs[0].nbytes + results[0].nbytes if trains else 0
    return sum(tensor.nbytes for tensor in [*inputs, *results]) + backward


def _aten_operators(call):
    """The ATen operators that do any work during a call."""
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        call()
    names = (event.name.partition("::") for event in trace.events())
    return sorted({name for library, _, name in names if library == "aten"} - FREE_OPERATORS)
