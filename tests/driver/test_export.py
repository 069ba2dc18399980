"""`mlirfuse.export`, seen through what `mlirfuse.load` then gives."""

import copy
import dataclasses
import io

import pytest
import torch
import torch.nn.functional as F
from export_harness import check, kernels_of, profiled, round_trip, run_on_kernels
from harness import SMALL_GPU, EmulatedGpu, numbers
from torch._higher_order_ops.effects import _get_effect
from torch.export import Dim

import mlirfuse
from mlirfuse.driver.export import specializations, variants
from mlirfuse.host_program import Chain
from mlirfuse.runtime import encoding
from mlirfuse.runtime.exported import machine
from mlirfuse.runtime.exported.kernel import ExportedKernel
from mlirfuse.targets import parse_target

pytestmark = pytest.mark.filterwarnings("error::mlirfuse.FallbackWarning")


def test_a_module_keeps_its_buffers_its_ties_and_its_example(tmp_path):
    layers = [torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)]
    layers[2].weight = layers[0].weight
    eager = copy.deepcopy(model := torch.nn.Sequential(*layers))
    loaded = round_trip(model, (torch.randn(5, 8),), tmp_path)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    for x in torch.randn(3, 5, 8):
        result = run_on_kernels(loaded, x.requires_grad_())
        torch.testing.assert_close(result, eager(x))
        assert not result.requires_grad
    state = loaded.state_dict()
    torch.testing.assert_close(state, {name: eager.state_dict()[name] for name in state})
    assert state["1.num_batches_tracked"] == 3
    assert sum(tensor.dim() == 2 for tensor in set(state.values())) == 1


def test_each_size_of_a_range_gets_the_planners_own_variant(tmp_path, monkeypatch):
    def centred(x):
        return (x - x.mean()).squeeze(0)

    loaded = round_trip(centred, (numbers(8),), tmp_path, dynamic_shapes=({0: Dim.DYNAMIC},))
    monkeypatch.setattr("mlirfuse.runtime.exported.kernel.serves", None)
    for count in 1, 2, 77, 5000, 1 << 21:
        check(loaded, centred, numbers(count))
    assert any(variant.plan.split for kernel in kernels_of(loaded) for variant in kernel.extents)
    assert loaded(torch.empty(0)).shape == (0,)


def test_sizes_past_the_last_variant_still_run_on_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 1)
    monkeypatch.setattr("mlirfuse.runtime.exported.kernel.serves", lambda *_: False)
    shapes = ({1: Dim("width", min=3)},)
    loaded = round_trip(lambda x: x.softmax(-1), (numbers(2, 8),), tmp_path, dynamic_shapes=shapes)
    assert [len(kernel.binaries) for kernel in kernels_of(loaded)] == [2]
    check(loaded, lambda x: x.softmax(-1), numbers(2, 100_003))


def test_a_chain_and_partial_sums_run_on_a_machine_of_another_size(tmp_path, monkeypatch):
    def fn(x, keys):
        scores = (x @ keys).softmax(-1)
        return scores @ keys.t(), x.square().sum(1), x.sum(0)

    x, keys = numbers(2048, 16) / 4, numbers(16, 1024) / 4
    mlirfuse.export(fn, (x, keys), tmp_path / "model", target="cpu:cores=1,cache=65536")
    monkeypatch.setattr(machine, "host_cpu", lambda: parse_target("cpu:cores=64,cache=4194304"))
    loaded = mlirfuse.load(tmp_path / "model")
    regions = loaded._artifact.specializations[0].graph.regions.values()
    assert any(isinstance(step, Chain) for region in regions for step in region.program.steps)
    check(loaded, fn, x, keys)


def test_a_saved_program_keeps_its_relations_and_its_guards(tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 1)
    monkeypatch.setattr(specializations, "MOST_TRACES", 1)

    class Pairs(torch.nn.Module):
        def forward(self, x, *rest, count):
            assert rest[0].shape[0] % 3 == 0
            return x.view(-1, 2).sum(1) * rest[0] + count

    auto, n = Dim.AUTO, Dim("n", min=3, max=99)
    example = (numbers(12), numbers(6)), {"count": 5}
    program = torch.export.export(Pairs(), *example, dynamic_shapes=({0: auto}, ({0: auto},), auto))
    torch.export.save(program, saved := io.BytesIO())
    loaded = round_trip(torch.export.load(saved), None, tmp_path)
    x, y = numbers(18), numbers(9)
    assert torch.equal(run_on_kernels(loaded, x, y, count=7), Pairs()(x, y, count=7))
    with pytest.raises(mlirfuse.InputError, match="% 3"):
        loaded(numbers(8), numbers(4), count=7)
    with pytest.raises(
        mlirfuse.InputError, match=r"// 2\) == rest_0.shape\[0\], but x.shape\[0\] is 16"
    ):
        loaded(numbers(16), y, count=7)

    halves = round_trip(
        lambda x: x[1::2] + 1, (numbers(9),), tmp_path, dynamic_shapes=[{0: 2 * n + 1}]
    )
    check(halves, lambda x: x[1::2] + 1, numbers(21))
    with pytest.raises(mlirfuse.InputError, match=r"\[2\*\w+ \+ 1\], not \[20\]"):
        halves(numbers(20))


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


def test_containers_and_constants(tmp_path, monkeypatch):
    torch.export.register_dataclass(Pair, serialized_type_name="Pair")

    def spread(pair, named, *, power):
        return Pair(pair.low - named["a"], pair.high**power + named["b"]), None, "done"

    x, y = numbers(4), numbers(4) + 1
    loaded = round_trip(spread, (Pair(x, x), {"a": x, "b": x}), tmp_path, kwargs={"power": 2})
    given = Pair(x, y), {"b": x, "a": y}
    pair, *rest = run_on_kernels(loaded, *given, power=2)
    assert (type(pair), rest) == (Pair, [None, "done"])
    torch.testing.assert_close(vars(pair), vars(spread(*given, power=2)[0]))
    with pytest.raises(mlirfuse.InputError, match=r"kwargs\['power'\] was fixed at 2"):
        loaded(*given, power=3)

    mlirfuse.export(lambda x: Pair(x - 1, x + 1), (x,), tmp_path / "pair")
    monkeypatch.delitem(torch.utils._pytree.SUPPORTED_NODES, Pair)
    assert torch.equal(mlirfuse.load(tmp_path / "pair")(x).high, x + 1)


def test_inputs_in_any_layout_and_state(tmp_path):
    def fn(x, weight):
        return (x @ weight).relu() + x

    x, weight = numbers(6, 6), numbers(6, 6) + 1
    loaded = round_trip(fn, (x, weight), tmp_path)
    for other in x.t(), x[:1].expand(6, 6), numbers(6, 12)[:, 1::2], torch._neg_view(x), x:
        assert torch.equal(run_on_kernels(loaded, other, weight), fn(other, weight))
    expected = fn(x / 3, weight)
    with torch.autocast("cpu"), torch.inference_mode():
        torch.testing.assert_close(run_on_kernels(loaded, x / 3, weight), expected)


def test_updated_inputs_even_if_they_overlap_or_have_gaps(tmp_path):
    def step(x, y):
        x.mul_(2)
        return x + y

    loaded = round_trip(step, (numbers(4), numbers(4)), tmp_path)
    run_on_kernels(loaded, x := numbers(4), numbers(4))
    assert x._version == 1
    for pick in lambda m: (m[:4], m[4:]), lambda m: (m[:4], m[2:6]), lambda m: (m[::2], m[1::2]):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        assert torch.equal(loaded(*pick(ours)), step(*pick(theirs)))
        assert torch.equal(ours, theirs)


def test_loops_lists_and_sizes_that_depend_on_data(tmp_path):
    def fn(x, tensors):
        torch._foreach_mul_(tensors, 2.0)
        start = torch.zeros((), dtype=torch.int64), x
        _, x = torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2 - 1), start)
        return x[x > 0].softmax(0)

    tensors = [numbers(n + 2, 3) for n in range(20)]
    loaded = round_trip(fn, (numbers(9), tensors), tmp_path)
    graph = loaded._artifact.specializations[0].graph
    assert {body.is_boxed for body in graph.bodies.values()} == {True, False}
    doubled, x = [tensor * 2 for tensor in tensors], torch.arange(9.0) / 4
    torch.testing.assert_close(run_on_kernels(loaded, x, tensors), (x * 8 - 7)[4:].softmax(0))
    torch.testing.assert_close(tensors, doubled)
    assert loaded(-x, tensors).shape == (0,)


def test_effects_and_random_numbers(tmp_path):
    def fn(x, calls):
        return F.dropout(torch.linalg.inv(x) + calls.add_(1))

    loaded = round_trip(fn, (x := torch.eye(3) * 2, calls := torch.zeros(3)), tmp_path)
    torch.manual_seed(0)
    expected = fn(x, calls.clone())
    torch.manual_seed(0)
    assert torch.equal(run_on_kernels(loaded, x, calls), expected)
    if _get_effect(torch.ops.aten._linalg_check_errors.default):  # or torch's tracing drops it
        with pytest.raises(torch.linalg.LinAlgError):
            loaded(x * 0, calls)


def test_a_gpu_is_targeted_from_the_cpu(tmp_path, monkeypatch):
    """The file's kernels run on an emulated GPU of another size, in place of `cuda:0`."""
    monkeypatch.setattr(variants, "MOST_VARIANTS", 2)
    weight, path = numbers(24), tmp_path / "gpu"

    def fn(x):
        return (x * weight + torch.arange(24, device=x.device)).softmax(-1)

    shapes = ({0: Dim("rows", min=3)},)
    mlirfuse.export(fn, (numbers(5, 24),), path, dynamic_shapes=shapes, target="sm_90")
    if not torch.cuda.is_available():
        with pytest.raises(mlirfuse.LoadError, match=r"a GPU from sm_90 on as cuda:0, .* none"):
            mlirfuse.load(path)
    gpu, places, chosen, choose = EmulatedGpu(SMALL_GPU), set(), [], ExportedKernel.choose
    monkeypatch.setitem(encoding._READERS, "device", lambda d: places.add(d) or torch.device("cpu"))
    monkeypatch.setattr(machine, "_gpu", lambda *_: gpu)
    monkeypatch.setattr(
        ExportedKernel, "choose", lambda *a: chosen.append(choose(*a)) or chosen[-1]
    )
    loaded = mlirfuse.load(path)
    for x in numbers(5, 24), numbers(301, 24), numbers(5 * 24 + 1)[1:].view(5, 24):
        result, called = profiled(lambda x=x: loaded(x))
        torch.testing.assert_close(result, fn(x))
        assert "aten::exp" not in called
    (kernel,) = kernels_of(loaded)
    assert "cuda:0" in places
    assert all(b".target sm_90" in binary.code for binary in gpu.kernels)
    assert (chosen[0][0] != kernel.general, chosen[-1][0]) == (True, kernel.general)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("target", [None, "sm_80"])
def test_a_file_runs_on_a_real_gpu(tmp_path, target):
    """With a target, the model is exported from the CPU."""
    layers = torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.LayerNorm(96), torch.nn.Softmax(0)
    model, device = torch.nn.Sequential(*layers).eval(), "cpu" if target else "cuda"
    example, shapes = numbers(8, 64).to(device), ({0: Dim("rows", min=3, max=1 << 17)},)
    loaded = round_trip(
        model.to(device), (example,), tmp_path, dynamic_shapes=shapes, target=target
    )
    for rows in 8, 3, 301, 1 << 17:
        x = numbers(rows, 64).cuda()
        result, called = profiled(lambda x=x: loaded(x))
        torch.testing.assert_close(result, model.cuda()(x))
        assert "cuLaunchKernelEx" in called
        assert not any(word in name for name in called for word in ("gelu", "erf", "softmax"))
    with pytest.raises(mlirfuse.InputError, match="cpu"):
        loaded(numbers(8, 64))


def test_pools_and_attention_are_traced_for_an_absent_gpu(tmp_path, monkeypatch):
    def fn(image):
        x = F.max_pool2d(image, 2).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).flatten(2)

    mlirfuse.export(fn, (image := numbers(1, 3, 4, 16) / 4,), tmp_path / "gpu", target="sm_80")
    monkeypatch.setitem(encoding._READERS, "device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(machine, "_gpu", lambda *_: EmulatedGpu("sm_80:sms=4"))
    result, called = profiled(lambda: mlirfuse.load(tmp_path / "gpu")(image))
    torch.testing.assert_close(result, fn(image))
    assert "aten::scaled_dot_product_attention" in called
    assert "aten::maximum" not in called


def test_what_cannot_be_exported(tmp_path):
    class Shared(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("part", self.whole[1:])

        def forward(self, x):
            return self.whole.add_(1) * self.part.sum() + x

    x, path = numbers(4), tmp_path / "model"
    for model, args, settings, message in [
        (3, (x,), {}, "no module, function or ExportedProgram"),
        (torch.sin, x, {}, "args must be a tuple"),
        (torch.sin, (x,), {"path": tmp_path / "absent" / "model"}, "folder does not exist"),
        (torch.sin, (x,), {"target": "tpu"}, "unknown target"),
        (Shared(), (x,), {}, "updates a buffer that shares its memory"),
        (lambda x: x.t_() + 1, (numbers(2, 3),), {}, "changes the shape"),
    ]:
        with pytest.raises(mlirfuse.MlirfuseError, match=message):
            mlirfuse.export(model, args, **{"path": path} | settings)
    assert not list(tmp_path.iterdir())


@torch.library.custom_op("exporting::count_in_second_row", mutates_args={"x"})
def count_in_second_row(x: torch.Tensor) -> None:
    x[1] += 1


def test_a_custom_operators_view_is_never_put_on_other_elements(tmp_path):
    def fn(x):
        count_in_second_row(view := x.t())
        return view * 2

    loaded = round_trip(fn, (numbers(8, 4)[2:6],), tmp_path)
    ours, eagers = numbers(8, 4), numbers(8, 4)
    assert torch.equal(run_on_kernels(loaded, ours[:4]), fn(eagers[:4]))
    for part in (lambda x: x[2:6]), (lambda x: x[:4].t()):
        assert torch.equal(loaded(part(ours)), fn(part(eagers)))
    assert torch.equal(ours, eagers)
