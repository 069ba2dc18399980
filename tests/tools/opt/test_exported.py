"""What torch-mlir exports compiles to kernels that give eager's results."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, assert_as_accurate
from linalg_harness import Fused
from operators.exactly import normal
from torch_mlir import fx

from mlirfuse.errors import LocatedError
from mlirfuse.tools.opt import main as opt

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # of torch.export


class Model(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *tensors):
        return self.fn(*tensors)


def exported(fn, *tensors, dynamic=False):
    sizes = tuple(dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for t in tensors)
    shapes = (sizes,) if dynamic else None
    return str(
        fx.export_and_import(Model(fn), *tensors, output_type="torch", dynamic_shapes=shapes)
    )


def compare(text, fn, *tensors):
    wide = [t.double() if t.is_floating_point() else t for t in tensors]
    for device in DEVICES:
        got = Fused(text, device, passes="import,normalize")(*tensors)
        for results in zip(got, fn(*tensors), fn(*wide), strict=True):
            assert_as_accurate(*results)


def layers(x, w):
    norms = F.layer_norm(x, (64,), w, w), F.rms_norm(x, (64,), w), F.normalize(x)
    return x.softmax(-1), *norms, F.gelu(x + w) + x


@pytest.mark.sliced(most=1)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
def test_common_layers(tmp_path, capfd, dtype, dynamic):
    x, w = normal(8, 64, dtype=dtype), normal(64, dtype=dtype, seed=1)
    (path := tmp_path / "layers.mlir").write_text(text := exported(layers, x, w, dynamic=dynamic))
    assert opt.run([str(path), "--import", "--gpu=target=sm_90", "--emit=ptx"]) == 0
    assert ".visible .entry" in capfd.readouterr().out
    compare(text, layers, normal(5, 64, dtype=dtype) if dynamic else x, w)


def test_what_the_stock_lowering_gets_wrong_is_right():
    def fn(x, y, ones, big):
        halves = ones.sum(), (ones * 100).mean(), ones / 1024 * 1e5
        nans = x.argmax(1), x.argmin(), x.maximum(y), x.minimum(y), x.clamp(0, 1), x.clamp(y, y + 1)
        functions = F.gelu(y, approximate="tanh"), (x * 1e-9).expm1(), x.reciprocal(), x**-0.5
        return *halves, *nans, *functions, -big, (ones * 200).to(torch.uint8).sum()

    x, y = normal(4, 8), normal(8, seed=1)
    x[1, 3] = x[1, 6] = y[5] = math.nan
    x[2, 0], x[2, 1] = 0, -math.inf
    tensors = x, y, torch.ones(4096).half(), torch.tensor([2**60 + 1, 3])
    compare(exported(fn, *tensors), fn, *tensors)


def test_weights_become_trailing_arguments():
    layer, x = torch.nn.RMSNorm(64).requires_grad_(False), normal(8, 64)
    layer.weight.normal_()
    got = Fused(exported(layer, x), passes="import,normalize")(x, layer.weight.data)
    torch.testing.assert_close(got[0], layer(x))


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: 0.1 - x, "rounded to float32"),
        (lambda x: x // 0.1, "is not supported"),
        (lambda x: F.dropout(x), "is not supported"),
        (lambda x: x.view(-1, x.shape[0]), "several dynamic sizes"),
    ],
)
def test_the_rest_is_refused(fn, message):
    text = exported(fn, normal(4, 6, dtype=torch.float64), dynamic=True)
    with pytest.raises(LocatedError, match=message):
        Fused(text, passes="import,normalize")
