"""Runs one sample eagerly and compiled, and says how it went."""

import contextlib
import functools
import warnings

import harness
import torch
from operators.database.expected import difference_for
from operators.database.programs import DynamicPrograms, StaticPrograms
from operators.database.samples import calls
from operators.database.ties import OPEN_TIES, StableTies
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.frontend.importer.rules.table import RULES

VERDICTS = {
    "compiled": "our kernels did all the work, and the result is eager's",
    "raised": "eager refuses the input, and so does the compiled function",
    "empty": "a tensor has no elements, so ATen ran; the result is eager's",
    "fallback": "ATen ran some of it, or there was nothing to compute",
    "torch": "PyTorch's own tracing fails in the same way, or eager's result is unspecified",
    "expected": "our kernels ran, and the result has a known difference in rounding",
    "wrong": "a value, dtype, shape, stride or input differs from eager's",
    "failed": "compiling or running raised an exception",
    "crashed": "the process died or hung",
}
FAULTS = ("wrong", "failed", "crashed")
# These compute nothing, and tracing removes or replaces them.
_BOOKKEEPING = {"empty", "empty_like", "new_empty", "empty_strided", "resize", "lift_fresh"}


@functools.cache
def _known_names():
    operators = [*RULES, *decompositions(eager_random=True)]
    return {str(op).split(".")[1] for op in operators if not isinstance(op, str)} | _BOOKKEEPING


class _Watcher(TorchDispatchMode):
    """Notes eager's ATen calls, so that no time is spent tracing what we have no rule for."""

    def __init__(self):
        super().__init__()
        self.computing = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            name = func.overloadpacket.__name__
            self.computing.add(name if name.endswith("__") else name.removesuffix("_"))
        return func(*args, **(kwargs or {}))


def _twin(tensor):
    """A copy with the same strides and offset."""
    storage = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    storage.set_(tensor.untyped_storage().clone())
    copy = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.requires_grad_(tensor.requires_grad)


def _widened(tensor):
    """Nothing is wider than f64. There a nudge by an ulp shows the reach of eager's rounding."""
    if tensor.dtype != torch.float64:
        return tensor.double() if tensor.is_floating_point() else tensor
    places = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    return tensor * (1 + torch.finfo(torch.float64).eps * (places % 2 * 2 - 1).double())


def _observe(fn, tensors, widen=False):
    """The results, the gradients if there are any, and the inputs afterwards."""
    inputs = [_twin(t) for t in tensors]
    if widen:
        inputs = list(map(_widened, inputs))
    torch.manual_seed(0)
    results = tree_leaves(fn(*inputs))
    live = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
    if live:
        ramps = (
            torch.arange(r.numel(), device=r.device).view(r.shape) % 7 / 4 - 0.625 for r in live
        )
        seeds = [ramp.to(r.dtype) for ramp, r in zip(ramps, live, strict=True)]
        wanted = [t for t in inputs if t.requires_grad]
        gradients = torch.autograd.grad(live, wanted, seeds, materialize_grads=True)
        results += [gradient.contiguous() for gradient in gradients]
    return results + inputs


def _compare(got, eager, exact, elementwise, distance):
    if not isinstance(eager, torch.Tensor):
        assert got == eager, f"{got} is not {eager}"
        return
    assert (got.dtype, got.shape) == (eager.dtype, eager.shape), (
        f"{got.dtype}{list(got.shape)} is not {eager.dtype}{list(eager.shape)}"
    )
    if got.numel():
        assert harness.strides_that_matter(got) == harness.strides_that_matter(eager), (
            f"the strides {got.stride()} are not {eager.stride()}"
        )
    if not got.is_floating_point():
        torch.testing.assert_close(got, eager, rtol=0, atol=0, equal_nan=True)
        return
    info = torch.finfo(got.dtype)
    ulps = info.eps * (1 if got.dtype.itemsize < 4 else 8)
    a, b = got.detach().double(), eager.detach().double()
    near = torch.isclose(a, b, rtol=ulps, atol=info.tiny, equal_nan=True)
    near |= (a - b).abs() <= distance
    if near.all():
        return
    c = exact()
    c = c.detach().double() if c is not None and c.shape == b.shape else b
    if got.dtype == torch.float64:  # only a sum may gain by the nudge, and no step function
        c = b if elementwise else torch.where(torch.isclose(c, b, rtol=2**-44, atol=0), c, b)
    error = (b - c).abs().nan_to_num(0, 0, 0)
    scale = c.abs().nan_to_num(0, 0, 0)
    # An element of a sum, or of a gradient, is only as exact as the terms that cancelled in it.
    allowed = torch.maximum(2 * error, ulps * scale.clamp(min=1))
    near |= (a - c).abs() <= (allowed if elementwise else allowed.max())
    near |= a == c.to(got.dtype)
    if not near.all():
        at = (~near).flatten().nonzero()[0].item()
        values = [t.flatten()[at].item() for t in (a, b, c)]
        raise AssertionError("element {}: {} where eager has {} and f64 {}".format(at, *values))


def _fault(task, fn, compiled, tensors, expected, distance=0):
    """The verdict and its reason if `compiled` does not do what eager does, and otherwise None."""

    @functools.cache
    def exact():
        # A function of integers computes in floats, so its reference needs them in float64.
        is_promoted = isinstance(task.op, UnaryUfuncInfo) and expected[0].is_floating_point()
        given = [t.double() if is_promoted and not t.is_floating_point() else t for t in tensors]
        with contextlib.suppress(Exception):
            return _observe(fn, given, widen=True)
        return [None] * len(expected)

    try:
        got = _observe(compiled, tensors)
    except Exception as error:
        if isinstance(expected, Exception):
            return None
        return "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if isinstance(expected, Exception):
        return "wrong", f"no error, where eager says: {str(expected)[:150]}"
    elementwise = isinstance(task.op, (UnaryUfuncInfo, BinaryUfuncInfo)) and not task.differentiates
    for number, (ours, eagers) in enumerate(zip(got, expected, strict=True)):
        try:
            _compare(ours, eagers, lambda number=number: exact()[number], elementwise, distance)
        except AssertionError as error:
            return "wrong", f"result {number}: {' '.join(str(error).split())[:300]}"
    return None


def _divides_by_zero(call):
    """Integers. Only the CPU raises, and what CUDA gives is unspecified."""
    try:
        call(*(tensor.cpu() for tensor in call.tensors))
    except Exception as error:
        return "ZeroDivisionError" in str(error)
    return False


def _copying(view):
    """So that a kernel reads through the view. Dynamo is slow to trace pytree's own map."""

    def copied(*arguments, **keywords):
        result = view(*arguments, **keywords)
        if isinstance(result, (list, tuple)):
            return [part.clone() if isinstance(part, torch.Tensor) else part for part in result]
        return result.clone() if isinstance(result, torch.Tensor) else result

    return copied


def _judge(task, call, programs):
    tensors, fn, watcher = call.tensors, call, _Watcher()
    if any(t.layout != torch.strided or t.is_complex() or t.is_meta for t in tensors):
        return "fallback", "a sparse or complex tensor"
    with contextlib.suppress(Exception):
        copies = [_twin(t) for t in tensors]
        with watcher:
            call(*copies)
        if not watcher.computing:
            fn = call.to(_copying(call.op))
    if unknown := watcher.computing - _known_names():
        return "fallback", ", ".join(sorted(unknown))
    if watcher.computing and watcher.computing <= _BOOKKEEPING:
        return "fallback", "nothing to compute"
    try:
        expected = _observe(fn, tensors)
    except Exception as error:
        expected = error

    compiled, graphs = programs.ours(fn, raises=isinstance(expected, Exception))
    fault = _fault(task, fn, compiled, tensors, expected)
    if fault and fault[0] == "wrong" and watcher.computing & OPEN_TIES:
        with StableTies():
            stable = _observe(fn, tensors)
        fault = _fault(task, fn, compiled, tensors, stable)
    if fault:
        if task.device == "cuda" and fault[0] == "wrong" and _divides_by_zero(call):
            return "torch", "an integer is divided by zero"
        known = difference_for(task, tensors)
        if known and not _fault(task, fn, compiled, tensors, expected, known.distance):
            return "expected", known.reason
        theirs = _fault(task, fn, programs.of_torch_alone(fn), tensors, expected)
        is_theirs = theirs is not None and (
            theirs == fault or (not graphs and theirs[0] == "failed")
        )
        return ("torch", theirs[1][:70]) if is_theirs else fault
    if isinstance(expected, Exception):
        return "raised", ""
    if any(isinstance(t, torch.Tensor) and not t.numel() for t in expected):
        return "empty", ""
    if left := {fallback.op.split(".")[1] for graph in graphs for fallback in graph.fallbacks}:
        return "fallback", ", ".join(sorted(left))
    ran = any(region.kernels for graph in graphs for region in graph.regions)
    return ("compiled", "") if ran else ("fallback", "nothing to compute")


def verdicts(task):
    """For each sample: its number, the verdict, the reason, and the call if it has a fault."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            chosen = list(calls(task))
        except Exception as error:
            return [(-1, "torch", f"no samples: {error}"[:200], "")]
        programs = DynamicPrograms() if task.is_dynamic else StaticPrograms()
        judged = [(number, *_judge(task, call, programs), call) for number, call in chosen]
    return [
        (n, verdict, why, str(call) if verdict in FAULTS else "")
        for n, verdict, why, call in judged
    ]
