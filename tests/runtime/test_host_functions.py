"""A call is machine code from its first operator to its last, and leaks nothing."""

import contextlib
import ctypes
import gc
import struct
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import Compiled, numbers

from mlirfuse.driver.host_code import routines
from mlirfuse.host_abi import LAUNCH_ON_GPU, GpuLaunch
from mlirfuse.runtime.cpu_device import CpuDevice
from mlirfuse.runtime.cpu_loader import load_builtin

TABLE = numbers(8)


def python_calls(run):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event) if "call" in event else None)
    try:
        run()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_longer_graph_runs_no_more_python(dynamic):
    def counted(depth):
        def fn(x, w):
            for _ in range(depth):
                x = F.pad((x @ w.t()).softmax(-1)[1:], (0, 0, 0, 1)).sort(0)[0].view(-1, 8)
            return x

        compiled = torch.compile(fn, backend="mlirfuse", dynamic=dynamic, options={"strict": True})
        arguments = numbers(6, 8), numbers(8, 8)
        torch.testing.assert_close(compiled(*arguments), fn(*arguments))
        return python_calls(lambda: compiled(*arguments))

    assert counted(4) == counted(1)


def lookup(x, table, index):
    return torch.linalg.cholesky((x @ x.t()).relu() + table[index]) * 2


@pytest.mark.parametrize(
    ("shift", "index", "error"),
    [(99.0, 0, None), (99.0, 7, IndexError), (-99.0, 0, torch.linalg.LinAlgError)],
)
def test_errors_are_eagers_and_every_tensor_is_released(shift, index, error):
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    compiled = Compiled(lookup)

    def call():
        arguments = numbers(4, 4), torch.eye(4)[None] * shift, torch.tensor([index])
        if error is None:
            torch.testing.assert_close(compiled(*arguments), lookup(*arguments))
        else:
            with pytest.raises(error):
                compiled(*arguments)
        return [weakref.ref(argument) for argument in arguments]

    call()
    before, references = live_tensors(), call()
    assert live_tensors() == before
    assert not any(reference() is not None for reference in references)
    assert compiled.kernels


@pytest.mark.parametrize(
    ("tail", "error", "message"),
    [
        (lambda y: TABLE[y.long()], IndexError, "index 36 is out of bounds"),
        (lambda y: (7 // (y.long() - 36) + 1).float(), RuntimeError, "ZeroDivisionError"),
        (lambda y: (y * 0, TABLE[y.sum(1).long()]), IndexError, "index 144 is out of"),
    ],
)
def test_an_error_is_eagers_when_a_dying_product_causes_it(tail, error, message):
    compiled = Compiled(lambda x: tail(x @ x))
    with pytest.raises(error, match=message):
        compiled(torch.full((4, 4), 3.0))
    assert compiled.kernels


class StandInDriver:
    """Takes the place of the four functions of CUDA's that a launch calls."""

    def __init__(self, status):
        self.calls, word = [], ctypes.c_uint64
        read = lambda address: word.from_address(address).value  # noqa: E731

        def launch(config, function, parameters, _):
            words = [read(read(parameters + 8 * number)) for number in range(5)]
            self.calls.append(("launch", read(config), read(config + 8), function, words))
            return status

        def get_context(place):
            word.from_address(place).value = 0
            return 0

        self.functions = {
            "launch": ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 4)(launch),
            "clear": ctypes.CFUNCTYPE(ctypes.c_int, word, ctypes.c_uint, word, word)(self.note),
            "get_context": ctypes.CFUNCTYPE(ctypes.c_int, word)(get_context),
            "set_context": ctypes.CFUNCTYPE(ctypes.c_int, word)(self.note),
        }

    def note(self, *arguments):
        self.calls.append(arguments)
        return 0


@pytest.mark.parametrize("status", [0, 720])
def test_the_gpu_launcher(status):
    def refuse(status):
        raise RuntimeError(status)

    driver, counters, workspace = StandInDriver(status), torch.zeros(4), torch.empty(64)
    record = GpuLaunch(
        *(
            CpuDevice().builtins._replace(allocate=lambda *_: workspace),
            struct.pack("q", 11),
            b"dQ",
        ),
        *(None, 77, struct.pack("qq", 5, 0), 8, lambda: 33, 44, 64, True, True),
        *({33: counters}, bool, None, refuse),
        **{name: ctypes.cast(f, ctypes.c_void_p).value for name, f in driver.functions.items()},
    )
    launch, held = load_builtin(routines(), LAUNCH_ON_GPU, record), sys.getrefcount(counters)
    with pytest.raises(RuntimeError, match="720") if status else contextlib.nullcontext():
        launch(1, 22)
    one = struct.unpack("q", struct.pack("d", 1))[0]
    words = [11, one, 22, workspace.data_ptr(), counters.data_ptr()]
    assert driver.calls == [(44,), (workspace.data_ptr(), 0, 16, 33), ("launch", 5, 33, 77, words)]
    assert sys.getrefcount(counters) == held
