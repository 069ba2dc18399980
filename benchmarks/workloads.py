"""What compare.py times: `CORE` has one graph of each kind, `WIDER` more from real models."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """A function, and `inputs(draw, *sizes)` for its arguments at the sizes of each device.

    `draw(*shape)` gives a random tensor: of `dtype`, else bfloat16 on CUDA and float32 on the CPU.
    """

    function: Callable
    inputs: Callable
    cuda: Sizes | None
    cpu: Sizes | None
    dtype: torch.dtype | None = None
    # The gradients are timed as well.
    trains: bool = False
    # Compiled with dynamic shapes at these sizes, before it meets those that are timed.
    first_seen: Sizes | None = None
    # So small that the host's time for the call is what counts.
    is_tiny: bool = False
    # For a random function: makes its results into figures that don't depend on the seed.
    summary: Callable | None = None


def alike(count=1):
    return lambda draw, *shape: [draw(*shape) for _ in range(count)]


def with_vectors(vectors, tensors=1, axis=-1):
    """Tensors of one shape, then parameters that run along `axis`."""
    return lambda draw, *shape: [
        *(draw(*shape) for _ in range(tensors)),
        *(draw(shape[axis]) for _ in range(vectors)),
    ]


def images(draw, *shape):
    return with_vectors(2, axis=1)(draw, *shape)


def nhwc_images(draw, *shape):
    image, *parameters = images(draw, *shape)
    return [image.to(memory_format=torch.channels_last), *parameters]


def logits_and_classes(draw, tokens, vocabulary):
    logits = draw(tokens, vocabulary)
    return [logits, torch.randint(vocabulary, (tokens,), device=logits.device)]


def linear_inputs(draw, features, tokens):
    return [draw(features, tokens), draw(features, features), draw(features)]


def rotary_inputs(draw, batch, heads, length, width):
    queries = draw(batch, length, heads, width).transpose(1, 2)
    angles = draw(length, width)
    return [queries, angles.cos(), angles.sin()]


def scores_and_mask(draw, batch, heads, length):
    scores = draw(batch, heads, length, length)
    return [scores, torch.ones(length, length, dtype=torch.bool, device=scores.device).triu(1)]


def embedding_inputs(draw, batch, length, width):
    words = draw(30522, width)  # BERT's vocabulary
    tokens = torch.randint(len(words), (batch, length), device=words.device)
    return [tokens, words, draw(length, width), draw(width), draw(width)]


def transposed_pair(draw, rows, columns):
    return [draw(rows, columns), draw(columns, rows)]


def total(x):
    return x.sum()


def softmax(x):
    return torch.softmax(x, dim=-1)


def layer_norm(x, gain, bias):
    return F.layer_norm(x, x.shape[-1:], gain, bias)


def layer_norm_for_fp8(x, gain, bias):
    normed = layer_norm(x, gain, bias)
    return torch.clamp(16 * normed, -448, 448), torch.amax(normed.abs())


def rms_norm(x, gain):
    return F.rms_norm(x, x.shape[-1:], gain, eps=1e-6)


def residual_rms_norm(x, residual, gain):
    stream = residual + x
    return rms_norm(stream, gain), stream


def batch_norm(x, gain, bias):
    return F.relu(F.batch_norm(x, None, None, gain, bias, training=True))


def kl_divergence(teacher, student):
    target = F.log_softmax(teacher, dim=-1)
    return torch.sum(target.exp() * (target - F.log_softmax(student, dim=-1)), dim=-1)


def standardize(table):
    variance, mean = torch.var_mean(table, dim=0)
    return (table - mean) * (variance + 1e-5).rsqrt()


def adam(weights, gradient, momentum, power):
    momentum = momentum.lerp(gradient, 0.1)
    power = (0.999 * power).addcmul(gradient, gradient, value=0.001)
    return weights - 1e-3 * momentum / (power.abs().sqrt() + 1e-8), momentum, power


def swiglu(projection):
    gate, value = projection.chunk(2, dim=-1)
    return F.silu(gate) * value


def rotary(queries, cos, sin):
    low, high = queries.chunk(2, dim=-1)
    return queries * cos + torch.cat([-high, low], dim=-1) * sin


def masked_softmax(scores, mask):
    return softmax((scores * 0.125).masked_fill(mask, -torch.inf))


def dropout_layer_norm(x, residual, gain, bias):
    return layer_norm(F.dropout(x, 0.1) + residual, gain, bias)


def embedding_layer_norm(tokens, words, positions, gain, bias):
    return layer_norm(F.embedding(tokens, words) + positions, gain, bias)


def entropy(logits):
    log_p = F.log_softmax(logits, dim=-1)
    return -torch.sum(log_p.exp() * log_p, dim=-1)


def column_moments(result):
    return torch.stack([result.mean(0), result.square().mean(0)])


FLOAT = torch.float32
M = 1 << 20

# One row a workload: function, inputs, sizes on CUDA, sizes on the CPU, and the rest.
# fmt: off
CORE = {
    "sum_all": Workload(total, alike(), (64 * M,), (16 * M,), FLOAT),
    "sum_grown": Workload(total, alike(), (64 * M,), (16 * M,), FLOAT, first_seen=(100,)),
    "sum_shrunk": Workload(total, alike(), (4096,), None, FLOAT, first_seen=(16 * M,)),
    "row_sum_reshaped": Workload(
        lambda x: x.square().sum(1), alike(), (8, 8 * M), (2, 8 * M), FLOAT, first_seen=(65536, 64)
    ),
    "column_sum": Workload(lambda x: x.sum(0), alike(), (65536, 1024), (16384, 1024)),
    "permute_sum": Workload(
        lambda x: x.mT.contiguous().sum(2), alike(), (1024, 512, 96), (256, 512, 96), FLOAT
    ),
    "pointwise_sum": Workload(
        lambda a, b: torch.sum(F.gelu(a) * b), alike(2), (64, 256, 56, 56), (8, 256, 56, 56)
    ),
    "layer_norm_amax": Workload(layer_norm_for_fp8, with_vectors(2), (16384, 4096), (1024, 4096)),
    "softmax": Workload(softmax, alike(), (16384, 4096), (1024, 4096)),
    "softmax_short": Workload(softmax, alike(), (302592, 197), (18912, 197)),
    "softmax_long": Workload(softmax, alike(), (1024, 131072), (32, 131072)),
    "softmax_grown": Workload(softmax, alike(), (8192, 8192), (512, 8192), first_seen=(64, 48)),
    "add_rms_norm": Workload(residual_rms_norm, with_vectors(1, 2), (16384, 4096), (1024, 4096)),
    "layer_norm": Workload(layer_norm, with_vectors(2), (65536, 768), (4096, 768)),
    "layer_norm_train": Workload(
        layer_norm, with_vectors(2), (16384, 4096), (1024, 4096), trains=True
    ),
    "cross_entropy_train": Workload(
        lambda logits, classes: F.cross_entropy(logits, classes),
        logits_and_classes, (4096, 50257), (128, 50257), trains=True,
    ),
    "kl_divergence": Workload(kl_divergence, alike(2), (1024, 32000), (64, 32000), FLOAT),
    "batch_norm_train": Workload(
        batch_norm, images, (64, 256, 56, 56), (8, 256, 56, 56), trains=True
    ),
    "batch_norm_nhwc": Workload(batch_norm, nhwc_images, (64, 256, 56, 56), (8, 256, 56, 56)),
    "group_norm_silu": Workload(
        lambda x, gain, bias: F.silu(F.group_norm(x, 32, gain, bias)),
        images, (32, 320, 64, 64), (4, 320, 64, 64),
    ),
    "standardize_columns": Workload(standardize, alike(), (65536, 512), (8192, 512), FLOAT),
    "argmax": Workload(lambda x: x.argmax(1), alike(), (64, 128256), (64, 128256), FLOAT),
    "cumsum": Workload(lambda x: x.cumsum(0), alike(), (32 * M,), (4 * M,), FLOAT),
    "adam_step": Workload(adam, alike(4), (16 * M,), (2 * M,), FLOAT),
    "linear_gelu": Workload(
        lambda x, weight, bias: F.gelu(F.linear(x.T, weight, bias)),
        linear_inputs, None, (196, 3072),
    ),
    "small_layer_norm": Workload(layer_norm, with_vectors(2), (8, 768), (8, 768), is_tiny=True),
}

WIDER = {
    "rms_norm_train": Workload(rms_norm, with_vectors(1), (8192, 5120), (768, 5120), trains=True),
    "bias_gelu_train": Workload(
        lambda x, bias: F.gelu(x + bias), with_vectors(1), (16384, 3072), (1024, 3072), trains=True
    ),
    "swiglu": Workload(swiglu, alike(), (4096, 22016), (256, 22016)),
    "rotary": Workload(rotary, rotary_inputs, (8, 32, 2048, 128), (1, 32, 1024, 128)),
    "masked_softmax": Workload(masked_softmax, scores_and_mask, (4, 16, 1024), (2, 12, 384)),
    "masked_softmax_train": Workload(
        masked_softmax, scores_and_mask, (16, 12, 512), (2, 12, 384), trains=True
    ),
    "dropout_layer_norm": Workload(
        dropout_layer_norm, with_vectors(2, 2), (32768, 1024), (4096, 1024), summary=column_moments
    ),
    "embedding_layer_norm": Workload(
        embedding_layer_norm, embedding_inputs, (128, 512, 768), (8, 512, 768)
    ),
    "softmax_channels": Workload(
        lambda x: x.softmax(1), alike(), (8, 21, 512, 512), (1, 21, 384, 384)
    ),
    "transposed_add": Workload(lambda a, b: a + b.T, transposed_pair, (6144, 8192), (1536, 2048)),
    "softmax_8_experts": Workload(softmax, alike(), (4 * M, 8), (M // 2, 8)),
    "norm_of_points": Workload(
        lambda x: torch.linalg.vector_norm(x, dim=1), alike(), (16 * M, 3), (2 * M, 3), FLOAT
    ),
    "instance_norm": Workload(
        lambda x, gain, bias: F.instance_norm(x, weight=gain, bias=bias),
        images, (16, 64, 224, 224), (2, 64, 160, 160),
    ),
    "entropy": Workload(entropy, alike(), (512, 151936), (32, 151936)),
    "l2_normalize": Workload(lambda x: F.normalize(x, dim=1), alike(), (131072, 384), (8192, 384)),
    "cumsum_rows": Workload(lambda x: x.cumsum(1), alike(), (1024, 32000), (128, 32000), FLOAT),
    "cumsum_columns": Workload(lambda x: x.cumsum(0), alike(), (8192, 4096), (2048, 2048), FLOAT),
    "batch_norm_nhwc_train": Workload(
        batch_norm, nhwc_images, (128, 512, 28, 28), (8, 512, 28, 28), trains=True
    ),
    "global_average_pool": Workload(
        lambda x: F.adaptive_avg_pool2d(x, 1), alike(), (512, 2048, 7, 7), (64, 2048, 7, 7)
    ),
}
# fmt: on

SUITES = {"core": CORE, "wider": WIDER, "all": CORE | WIDER}
