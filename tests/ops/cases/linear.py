import numpy as np
from scipy.special import erfc, expit

import jax_ops
from jax_ops._core import gpus
from jax_ops.ops.linear import add_norm, backward
from tests.ops.cases.norm import layer_norm, rms_norm
from tests.ops.spec import Args, Spec

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * erfc(-x / np.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * expit(x),
    "swiglu": lambda x: gated("silu", x),
    "geglu": lambda x: gated("gelu", x),
    "geglu_tanh": lambda x: gated("gelu_tanh", x),
}


def gated(function, x):
    half = x.shape[-1] // 2
    return ACTIVATIONS[function](x[..., :half]) * x[..., half:]


def linear_oracle(x, weight, bias, activation=None):
    return ACTIVATIONS[activation](x @ weight.T + (0 if bias is None else bias))


def operands(d, rows, n, k, bias=True):
    return d.floats(*rows, k), d.floats(n, k, scale=k**-0.5), d.floats(n) if bias else None


def plain(*rows, n, k, bias=True, **how):
    return lambda d: Args(*operands(d, rows, n, k, bias), **how)


def residual(*rows, n, k):
    return lambda d: Args(*operands(d, rows, n, k), d.floats(*rows, n))


def normalised(*rows, n, k, shift=0, weights=None):
    def case(d):
        norm = (d.floats(n).astype(weights or d.dtype) for _ in range(2))
        return Args(*operands(d, rows, n, k), d.floats(*rows, n, shift=shift), *norm, 1e-12)

    return case


def summed(*rows, n, k, kind):
    def case(d):
        norm = d.floats(n), d.floats(n) if kind == "layer" else None, 1e-5, kind
        return Args(*operands(d, rows, n, k, bias=kind == "layer"), d.floats(*rows, n, shift=1), *norm)

    return case


def sum_and_norm(x, weight, bias, residual, norm_weight, norm_bias, epsilon, kind):
    sums = linear_oracle(x, weight, bias) + residual
    if kind == "rms":
        return sums, rms_norm(sums, norm_weight, epsilon)
    return sums, layer_norm(sums, norm_weight, norm_bias, epsilon)


def has_gemm(platform, arrays):
    n, k = arrays[1].shape
    return platform == "cpu" or (
        gpus.common().capability == 90 and arrays[1].itemsize == 2 and n % 8 == 0 and k % 8 == 0
    )


def pulled_back(*rows, n, k):
    return lambda d: Args(d.floats(*rows, n), d.floats(n, k, scale=n**-0.5), d.floats(*rows, k, scale=2))


def linear_backward_gelu(cotangent, weight, sums, implementation=None):
    """The bias's gradient is a sum of rounded rows, so it is given their type, and their tolerance."""
    d_sums, d_bias = backward.activation_gradients_through(
        cotangent, weight, sums, "gelu", implementation=implementation
    )
    return d_sums, d_bias.astype(sums.dtype)


def gelu_backward_oracle(cotangent, weight, x):
    d_sums = cotangent @ weight * (erfc(-x / np.sqrt(2)) / 2 + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi))
    return d_sums, d_sums.reshape(-1, x.shape[-1]).sum(0)


BACKWARD = {
    "has_kernel": lambda platform, arrays: platform == "cuda" and has_gemm(platform, arrays),
    "cases": {
        "two row axes": pulled_back(2, 5, n=32, k=24),
        "one band of rows": pulled_back(65, n=96, k=200),
        "many rounds": pulled_back(4289, n=160, k=1544),
    },
}

# On Hopper, a few rows take the small tiles. Many take the large ones: several to a block, and ragged at each edge.
SPECS = [
    Spec(
        jax_ops.bert_linear_residual,
        lambda x, weight, bias, out: linear_oracle(x, weight, bias) + out,
        has_kernel=has_gemm,
        cases={
            "two row axes": residual(2, 5, n=32, k=64),
            "odd sizes": residual(13, n=7, k=70),
            "many rows": residual(4300, n=416, k=136),
            "no rows": residual(0, n=32, k=8),
        },
        wrong_types={r"out must have shape \[..., n\]": lambda d: Args(*operands(d, [2], 32, 8), d.floats(2, 8))},
    ),
    Spec(
        jax_ops.linear,
        linear_oracle,
        has_kernel=has_gemm,
        cases={
            "gelu": plain(2, 5, n=64, k=40, activation="gelu"),
            "odd sizes": plain(9, n=70, k=7, activation="gelu"),
            "relu, no bias": plain(129, n=96, k=8, bias=False, activation="relu"),
            "deep": plain(190, n=2304, k=1160, activation="gelu_tanh"),
            "many rows": plain(4300, n=1568, k=72, activation="gelu"),
            "one band of rows": plain(100, n=6400, k=8),
            "silu": plain(3, n=32, k=24, activation="silu"),
            "gated, half a tile": plain(5, n=32, k=8, activation="swiglu"),
            "gated, odd sizes": plain(9, n=74, k=7, activation="geglu"),
            "gated, deep": plain(67, n=224, k=1160, bias=False, activation="geglu_tanh"),
            "gated, many rows": plain(4300, n=1568, k=328, activation="swiglu"),
            "gated, one band of rows": plain(100, n=6432, k=8, activation="geglu"),
        },
        transformed=("gelu", "gated, half a tile"),
        wrong_types={
            "weight must have an even number of rows for 'swiglu'": plain(2, n=7, k=8, activation="swiglu"),
            "activation must be None or one of 'relu', .*, got 'tanh'": plain(2, n=8, k=8, activation="tanh"),
            r"weight must have shape \[n, k\] with k = 8": lambda d: Args(d.floats(2, 8), d.floats(8, 4)),
            r"bias must have shape \[n\] with n = 8": lambda d: Args(
                *operands(d, [2], 8, 8)[:2], d.floats(4), activation="geglu"
            ),
        },
    ),
    Spec(
        add_norm.linear_add_norm,
        lambda x, weight, bias, residual, *norm: layer_norm(linear_oracle(x, weight, bias) + residual, *norm),
        has_kernel=lambda platform, arrays: (
            has_gemm(platform, arrays) and (platform == "cpu" or len(arrays[1]) <= 1536)
        ),
        cases={
            "two row axes": normalised(2, 3, n=384, k=16),
            "two blocks": normalised(300, n=384, k=392, shift=4, weights=np.float32),
            "four blocks, many rounds": normalised(22_001, n=768, k=8),
            "one block": normalised(5, n=40, k=24),
            "ragged": normalised(300, n=312, k=40, shift=40),
            "too wide": normalised(3, n=1544, k=8),
        },
    ),
    Spec(
        add_norm.linear_add_and_norm,
        sum_and_norm,
        has_kernel=lambda platform, arrays: platform == "cuda" and has_gemm(platform, arrays),
        cases={
            "two row axes": summed(2, 3, n=40, k=16, kind="layer"),
            "many rounds": summed(4300, n=1024, k=8, kind="rms"),
        },
    ),
    Spec(backward.linear_backward_add, lambda cotangent, weight, addend: cotangent @ weight + addend, **BACKWARD),
    Spec(linear_backward_gelu, gelu_backward_oracle, **BACKWARD),
]
