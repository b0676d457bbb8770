import numpy as np

import jax_ops
from jax_ops import Ragged
from tests.ops.cases.linear import ACTIVATIONS, has_gemm
from tests.ops.cases.ragged_arithmetic import like, ragged
from tests.ops.spec import Args, Spec, offsets


def addmm(bias, x, other, beta=1, alpha=1, activation=None):
    return like(x, ACTIVATIONS[activation](alpha * x.values @ other + (beta * bias if beta else 0)))


def affine(bias, **how):
    """`bias` makes the addend of a product with 11 real rows, 3 spare ones and 32 columns."""
    return lambda d: Args(bias(d), ragged(d, [4, 0, 7], 64, scale=0.2), d.floats(64, 32), **how)


def is_plain_addmm(platform, arrays):
    """The cases below that scale also have a traced factor, or a bias for each row."""
    bias, values, _, other, *factors = arrays
    return not factors and bias.size <= other.shape[1] and has_gemm(platform, [values, other.T])


SPECS = [
    Spec(
        jax_ops.nested_linear,
        lambda x, weight, bias=0: like(x, x.values @ weight.T + bias),
        cases={
            "bias": lambda d: Args(ragged(d, [4, 0, 7], 64), d.floats(32, 64), d.floats(32)),
            "heads, odd sizes": lambda d: Args(ragged(d, [2, 1], 3, 7), d.floats(5, 7)),
            "no sequences": lambda d: Args(ragged(d, [], 8), d.floats(8, 8)),
        },
        wrong_values={
            "x.offsets has a sequence of length 4, longer than max_len = 3": lambda d: Args(
                ragged(d, [4], 8, max_len=3), d.floats(8, 8)
            )
        },
        wrong_types={
            r"weight must have shape \[n, k\] with k = 8": lambda d: Args(ragged(d, [1], 8), d.floats(8, 4)),
            "x must be a Ragged": lambda d: Args(d.floats(1, 8), d.floats(8, 8)),
        },
        handler="linear",
        has_kernel=lambda platform, arrays: has_gemm(platform, [arrays[0], arrays[2]]),
    ),
    Spec(
        jax_ops.nested_matmul,
        lambda x, other: like(x, x.values @ other),
        cases={"small": lambda d: Args(ragged(d, [4, 0, 7], 64), d.floats(64, 32))},
        wrong_values={
            "x.offsets reaches 9, past the 2 packed rows": lambda d: Args(
                Ragged(d.floats(2, 8), offsets([9]), 9), d.floats(8, 8)
            )
        },
        wrong_types={"other must be bfloat16": lambda d: Args(ragged(d, [1], 8), np.ones((8, 8), np.float32))},
        handler="linear",
        has_kernel=lambda platform, arrays: has_gemm(platform, [arrays[0], arrays[2].T]),
    ),
    Spec(
        jax_ops.nested_addmm,
        addmm,
        cases={
            "gelu": affine(lambda d: d.floats(32), activation="gelu"),
            "scaled, a bias for each row": affine(
                lambda d: d.packed([11], 32), beta=0.5, alpha=-2, activation="gelu_tanh"
            ),
            "one number, relu": affine(lambda d: d.floats(1, 1), activation="relu"),
            "beta 0": affine(lambda d: d.array([np.nan] * 32), beta=0),
            "traced beta 0": affine(lambda d: d.array([np.nan]), beta=np.zeros((), np.float32), alpha=3),
        },
        transformed=("gelu", "scaled, a bias for each row"),
        wrong_types={
            r"bias must broadcast to \[T, n\] = \(14, 32\), got \(5,\)": affine(lambda d: d.floats(5)),
            "activation must be .* got 'swish'": affine(lambda d: d.floats(32), activation="swish"),
        },
        handler="linear",
        has_kernel=is_plain_addmm,
    ),
]
