"""The emulator runs LLVM IR, so only a GPU would notice a mistake in these replacements."""

import pytest

from mlirfuse.backends.nvidia.ptxas_faults import avoided_in


def replacement(instruction):
    return " ".join(avoided_in(f"\t{instruction}\n").split())


@pytest.mark.parametrize("bits", [16, 32])
def test_a_negation_becomes_the_complement_of_one_less(bits):
    expected = f"add.s{bits} %r2, %r1, -1; not.b{bits} %r2, %r2;"
    assert replacement(f"neg.s{bits} \t%r2, %r1;") == expected


@pytest.mark.parametrize(
    ("operation", "steps"),
    [
        ("add.s16x2", "add.s16 a0, a0, b0; add.s16 a1, a1, b1;"),
        ("max.u16x2", "max.u16 a0, a0, b0; max.u16 a1, a1, b1;"),
        (
            "min.relu.s16x2",
            "min.s16 a0, a0, b0; max.s16 a0, a0, 0; min.s16 a1, a1, b1; max.s16 a1, a1, 0;",
        ),
    ],
)
def test_a_pair_is_computed_by_halves(operation, steps):
    assert replacement(f"{operation} \t%r3, %r1, %r2;") == (
        "{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, %r1; mov.b32 {b0, b1}, %r2; "
        f"{steps} mov.b32 %r3, {{a0, a1}}; }}"
    )


@pytest.mark.parametrize(
    "instruction", ["neg.s64 %rd2, %rd1;", "neg.f32 %r2, %r1;", "add.rn.bf16x2 %r3, %r1, %r2;"]
)
def test_the_others_stay(instruction):
    assert replacement(instruction) == instruction
