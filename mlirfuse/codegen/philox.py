"""Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011)."""

from collections.abc import Sequence

from mlirfuse.ir.builders.values import Value, constant

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
FRACTION_BITS = 24  # as many as an f32 holds exactly, so that nothing rounds up to 1


def _words(x: Value) -> tuple[Value, Value]:
    """The low and the high half of an i64."""
    return x.to("i32"), x.shift_in_zeros(32).to("i32")


def philox(key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Four random i32 words, from two of key and four of counter."""
    a, b, c, d = counter
    for _ in range(ROUNDS):
        a_low, a_high = _words(a.to("i64", signed=False) * MULTIPLIERS[0])
        c_low, c_high = _words(c.to("i64", signed=False) * MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [word + step for word, step in zip(key, KEY_STEPS, strict=True)]
    return [a, b, c, d]


def uniform(seed: Value, counter: Value) -> list[Value]:
    """Four f32 in [0, 1) for each lane of the i64 `counter`. `seed` is a scalar i64."""
    zero = constant(0, "i32", counter.lanes)
    words = philox(_words(seed), [*_words(counter), zero, zero])
    fractions = (word.shift_in_zeros(32 - FRACTION_BITS) for word in words)
    return [fraction.to("f32") * 2.0**-FRACTION_BITS for fraction in fractions]
