"""Every kind of plan and every type compiles and assembles for each GPU, with no GPU at hand."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from harness import assemble, numbers
from schedule.test_plans import GPU_PLANS

import mlirfuse
from mlirfuse.errors import OptionError
from mlirfuse.schedule.transforms import parse_plan
from mlirfuse.targets import parse_target
from mlirfuse.tools.opt import main as opt

# Each architecture, and the one whose PTX it gets. sm_130 is newer than LLVM and ptxas.
PTX_OF = {
    **dict.fromkeys(["sm_80", "sm_86", "sm_87", "sm_88"], "sm_80"),
    "sm_89": "sm_89",
    **dict.fromkeys(
        ["sm_90", "sm_100", "sm_101", "sm_103", "sm_110", "sm_120", "sm_121", "sm_130"], "sm_90"
    ),
}
TYPES = [
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float64),
    *(torch.bool, torch.uint8, torch.int16, torch.int64),
]


@functools.cache
def known_to_ptxas():
    if not shutil.which("ptxas"):
        return set()
    usage = subprocess.run(["ptxas", "--help"], capture_output=True, text=True, check=True)
    return set(re.findall(r"sm_\d+", usage.stdout))


def assert_assembles(ptx, written_for):
    """For each architecture that gets this PTX."""
    assert f".target {written_for}\n" in ptx
    for arch in known_to_ptxas() & {arch for arch in PTX_OF if PTX_OF[arch] == written_for}:
        assert "warning" not in assemble(ptx.encode(), arch)


def linalg_in(report):
    (text,) = (text for name, text in report.stages.items() if name.endswith("/linalg"))
    return text


def ptx_of(linalg, options):
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "kernel.mlir"), Path(folder, "kernel.ptx")
        source.write_text(linalg)
        assert opt.run([str(source), f"--gpu={options}", "--emit=ptx", "-o", str(result)]) == 0
        return result.read_text()


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize("kind", GPU_PLANS)
def test_every_kind_of_plan(kind):
    fn, shape, plan = GPU_PLANS[kind]
    report = mlirfuse.explain(fn, numbers(*shape), target="sm_90", plans={"*": plan}, strict=True)
    (kernel,) = report.kernels
    assert_assembles(kernel.asm, "sm_90")
    for arch in ("sm_80", "sm_89"):
        if parse_plan(plan).cluster <= parse_target(arch).largest_cluster:
            assert_assembles(ptx_of(linalg_in(report), f'target={arch} plan="{plan}"'), arch)


@pytest.mark.parametrize("arch", sorted(set(PTX_OF.values())))
def test_every_type(arch):
    def conversions(x, *stored):
        return [(x + y.float()).to(y.dtype) for y in stored]

    x = numbers(4, 256)
    stored = [x.to(dtype) for dtype in TYPES]
    report = mlirfuse.explain(conversions, x, *stored, target=arch, strict=True)
    assert report.kernels
    assert not report.fallbacks
    for kernel in report.kernels:
        assert_assembles(kernel.asm, arch)
    converts_float8 = any("cvt.rn.satfinite.e4m3x2" in kernel.asm for kernel in report.kernels)
    assert converts_float8 == (arch != "sm_80")


@pytest.fixture(scope="module")
def product_and_sum():
    return linalg_in(mlirfuse.explain(lambda x: x * x - 3, numbers(4096), target="sm_90"))


@pytest.mark.sliced(most=4)
@pytest.mark.parametrize("arch", PTX_OF)
def test_products_and_sums_stay_scalar_and_apart(arch, product_and_sum):
    """ptxas contracts `mul.rn.f32x2` and `add.rn.f32x2`, which LLVM writes from sm_100 on."""
    plan = 'plan="reorder(0) vectorize(swept, 4) bind(lanes=64) rfactor(parts)"'
    ptx = ptx_of(product_and_sum, f"target={arch} {plan}")
    assert set(re.findall(r"\t((?:mul|add|sub|fma)\S*f32\S*)", ptx)) == {"mul.rn.f32", "add.rn.f32"}
    assert ptx == ptx_of(product_and_sum, f"target={PTX_OF[arch]} {plan}")


@pytest.mark.sliced(most=2)
@pytest.mark.parametrize(
    ("plan", "fits", "too_small"),
    [
        ("bind(lanes=32, blocks=17)", "sm_89", "sm_86"),
        ("bind(lanes=32, blocks=25)", "sm_100", "sm_120"),
        ("bind(lanes=1024, blocks=2)", "sm_103", "sm_110"),
        ("bind(lanes=256) compute_at(shared)", "sm_87", "sm_121"),
        ("bind(lanes=256, cluster=2)", "sm_120", "sm_89"),
    ],
)
def test_explain_keeps_to_each_architectures_limits(plan, fits, too_small):
    def explained(target):
        plans = {"*": f"reorder(0, 1) merge(rows=1) {plan}"}
        return mlirfuse.explain(
            lambda x: x - x.amax(1, keepdim=True), numbers(2, 30000), target=target, plans=plans
        )

    assert explained(fits).kernels
    with pytest.raises(OptionError, match="is illegal"):
        explained(too_small)
