import functools

import jax.numpy as jnp
import numpy as np

from jax_ops._core import gpus
from jax_ops.ops import float8
from jax_ops.ops.attention.packed import varlen_attention_qkv_to_float8
from jax_ops.ops.linear.widening import widening_linear
from tests.ops.cases import attention
from tests.ops.cases.linear import ACTIVATIONS
from tests.ops.cases.norm import layer_norm, rms_norm
from tests.ops.spec import Args, Spec


def project(x, weight, scale, bias):
    return x @ weight.T * (1 if scale is None else scale) + bias


def activate(x, weight, scale, bias, out_scale, activation):
    return ACTIVATIONS[activation](project(x, weight, scale, bias)) * out_scale


def norm(x, residual, weight, bias, epsilon, kind):
    sums = x + (0 if residual is None else residual)
    bare = layer_norm(sums, 1, None, epsilon) if kind == "layer" else rms_norm(sums, 1, epsilon)
    wide = sums if weight is None else bare * weight + (0 if bias is None else bias)
    return wide, bare * 448 / np.sqrt(x.shape[-1])


def operands(d, rows, n, k):
    """Their products would overflow float16 before the scale."""
    x, weight = ((40 * d.rng.standard_normal(shape)).astype(jnp.float8_e4m3fn) for shape in [(*rows, k), (n, k)])
    return x, weight, np.float32(d.rng.uniform(0.5, 1, n) / 1600 / np.sqrt(k)), d.floats(n)


def projected(*rows, n, k):
    return lambda d: Args(*operands(d, rows, n, k))


def activated(*rows, n, k, activation):
    columns = n // 2 if "glu" in activation else n
    return lambda d: Args(*operands(d, rows, n, k), np.float32(d.rng.uniform(2, 8, columns)), activation)


def affine(d, width, form):
    """The last arguments, for a "post" norm with its weights or a pre-norm of the kind "layer" or "rms"."""
    return (d.floats(width), d.floats(width), 1e-5, "layer") if form == "post" else (None, None, 1e-5, form)


def normed(*rows, width, form, residual=True):
    def case(d):
        terms = d.floats(*rows, width), d.floats(*rows, width, shift=2) if residual else None
        return Args(*terms, *affine(d, width, form))

    return case


def one_large_element(d):
    """It lands on the largest float8."""
    return Args(d.array(1000 * np.eye(3, 384)), None, *affine(d, 384, "rms"))


def merged(*rows, n, k, form, wide=False):
    def case(d):
        product = (d.floats(*rows, k), d.floats(n, k, scale=k**-0.5), None, d.floats(n))
        return Args(*(product if wide else operands(d, rows, n, k)), d.floats(*rows, n, shift=2), *affine(d, n, form))

    return case


def widen(x, weight, scale, bias, norm, activation, out_scale, residual):
    if norm != "none":
        x = (layer_norm(x, 1, None, 1e-5) if norm == "layer" else rms_norm(x, 1, 1e-5)) * 448 / np.sqrt(x.shape[-1])
    sums = project(x, weight, scale, bias)
    return (sums if activation == "none" else ACTIVATIONS[activation](sums) * out_scale) + (
        0 if residual is None else residual
    )


def widened(rows, n, k, norm="none", activation="none", residual=False):
    def case(d):
        columns = n // 2 if "glu" in activation else n
        return Args(
            d.floats(rows, k, scale=40, shift=20),
            *operands(d, [0], n, k)[1:],
            norm=norm,
            activation=activation,
            out_scale=None if activation == "none" else np.float32(d.rng.uniform(2, 8, columns)),
            residual=d.floats(rows, columns) if residual else None,
        )

    return case


def on_hopper(platform, arrays):
    is_16_bit = any(x.itemsize == 2 for x in arrays)
    return platform == "cuda" and gpus.common().capability == 90 and is_16_bit and arrays[0].shape[-1] % 16 == 0


# The tensor cores keep about 14 bits of a sum of float8 products.
spec = functools.partial(Spec, has_kernel=on_hopper, tolerance=2e-3, dtypes=("bfloat16", "float16"), rounds=True)

SPECS = [
    spec(
        float8.float8_linear,
        project,
        cases={
            "two row axes": projected(2, 5, n=32, k=48),
            "deep": projected(190, n=2320, k=1168),
            "many rows": projected(4300, n=592, k=144),
            "odd sizes": projected(9, n=7, k=24),
        },
        wrong_types={"input must be float8_e4m3fn": lambda d: Args(d.floats(2, 16), *operands(d, [2], 16, 16)[1:])},
    ),
    spec(
        float8.float8_linear_activate,
        activate,
        cases={
            "gelu": activated(2, 5, n=48, k=32, activation="gelu"),
            "many rows": activated(4300, n=592, k=144, activation="gelu"),
            "relu": activated(129, n=208, k=16, activation="relu"),
            "gated": activated(5, n=32, k=16, activation="geglu"),
            "gated, many rows": activated(4300, n=608, k=272, activation="swiglu"),
        },
    ),
    spec(
        widening_linear,
        widen,
        tolerance=5e-6,
        cases={
            "gelu": widened(5, n=36, k=48, activation="gelu"),
            "one row, gated": widened(1, n=264, k=4096, norm="rms", activation="swiglu"),
            "one row, layer norm": widened(1, n=132, k=1040, norm="layer"),
            "uneven splits": widened(17, n=260, k=3472, residual=True),
            "no splits, and the ring goes round": widened(64, n=12804, k=912),
            "three tiles of rows": widened(257, n=136, k=656, activation="geglu"),
        },
    ),
    spec(
        float8.float8_norm,
        norm,
        has_kernel=lambda platform, arrays: platform == "cuda" and arrays[0].itemsize == 2,
        cases={
            "post": normed(2, 3, width=384, form="post"),
            "first": normed(33, width=776, form="layer", residual=False),
            "wide": normed(5, width=4104, form="rms"),
            "odd sizes": normed(5, width=37, form="post"),
            "one large element": one_large_element,
        },
    ),
    spec(
        float8.float8_linear_add_norm,
        lambda *args: norm(project(*args[:4]), *args[4:]),
        cases={
            "two row axes": merged(2, 3, n=48, k=16, form="post"),
            "many rounds": merged(9001, n=768, k=144, form="post"),
            "pre": merged(4300, n=1040, k=16, form="rms"),
            "16-bit operands": merged(300, n=400, k=80, form="layer", wide=True),
        },
    ),
    spec(
        varlen_attention_qkv_to_float8,
        attention.qkv_oracle,
        cases={
            "small heads": attention.fused([5, 0, 3], 2, 2, 32),
            "grouped": attention.fused([63, 65, 1, 130], 4, 2, 64, causal=True),
            "biased": attention.fused([70, 9], 2, 1, 48, radius=4),
            "large heads": attention.fused([129, 40], 2, 1, 128),
            "largest heads": attention.fused([65], 1, 1, 256),
            "odd heads": attention.fused([5, 3], 2, 2, 26),
        },
    ),
]
