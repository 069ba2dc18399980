"""The samples that are known to miss the bound by rounding alone, with how far and why."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    """In a sample whose first tensors have these `shapes`, and by default only in its gradients.

    `distance` is how far from eager's an element may lie. Any more is a fault again.
    """

    entries: tuple[str, ...]
    device: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    distance: float
    reason: str
    in_results: bool = False


DIFFERENCES = (
    Difference(
        ("native_layer_norm", "nn.functional.layer_norm"),
        "cpu",
        "f64",
        ((1,),),
        2e-13,
        "The gradient of a row of one element is 0, and eager's own error makes it 1e-13",
    ),
    Difference(
        ("nn.functional.linear_cross_entropy.chunked_none",),
        "cpu",
        "f16",
        ((8, 8), (8, 8), (8, 8)),
        0.004,
        "One gradient is 1.5 ulp from float64, and eager's 0.5. Eager's half `log_softmax` rounds "
        "inside, and ours only at the end. Here eager's errors happen to cancel",
    ),
    *(
        Difference(
            ("logcumsumexp",),
            device,
            "f64",
            ((5, 5, 5),),
            1e-12,
            "The gradient is a difference of exponentials of large logarithms, whose last bits it "
            "magnifies. float64 has no wider type to tell whose error that is",
        )
        for device in ("cpu", "cuda")
    ),
    Difference(
        ("pow",),
        "cuda",
        "f32",
        ((10, 5), ()),
        0.05,
        "The exponent's gradient is 27 ulp from float64, and eager's 5. It is a sum of 50 terms "
        "that cancel 70-fold, which are as accurate as eager's and are added in another order",
    ),
    Difference(
        ("erfinv",),
        "cuda",
        "f32",
        ((20, 20),),
        1e-4,
        "The gradient is `exp(y ** 2)`, which near 1 magnifies an ulp of the result tenfold",
    ),
    *(
        Difference(
            ("signal.windows.kaiser",),
            "cpu",
            dtype,
            (),
            4e-6,
            "The window is float32 for any dtype, and `i0` magnifies an ulp of its `linspace`",
            in_results=True,
        )
        for dtype in ("f32", "f64")
    ),
)


def difference_for(task, tensors):
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    for known in DIFFERENCES:
        sample = task.device, task.dtype, shapes[: len(known.shapes)]
        is_listed = (task.differentiates or known.in_results) and task.entry in known.entries
        if is_listed and sample == (known.device, known.dtype, known.shapes):
            return known
    return None
