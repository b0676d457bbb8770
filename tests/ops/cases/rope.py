import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec


def rope(x, positions, theta=10000.0, frequencies=None):
    if frequencies is None:
        frequencies = theta ** (-2 * np.arange(x.shape[2] // 2) / x.shape[2])
    pairs = len(frequencies)
    turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * np.outer(positions, frequencies))[:, None]
    return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], axis=-1)


def turned(tokens, heads, size, *, pairs=None, lowest=1, highest=50, frequency_type=np.float32, **how):
    def case(d):
        given = {} if pairs is None else {"frequencies": d.rng.random(pairs).astype(frequency_type or d.dtype)}
        return Args(d.floats(tokens, heads, size), lowest + d.ints(highest - lowest, tokens), **given, **how)

    return case


# A CUDA thread takes 16 bytes of four heads where the sizes allow, and otherwise one element.
SPECS = [
    Spec(
        jax_ops.rope,
        rope,
        tolerance=1e-5,
        cases={
            "part of an odd head": turned(5, 2, 7, pairs=2),
            "far positions": turned(67, 9, 128, lowest=-131_072, highest=131_072, theta=500_000),
            "part of an aligned head": turned(33, 5, 80, pairs=16, frequency_type=None),
            "many tokens": turned(66_000, 1, 2),
            "no tokens": turned(0, 2, 8),
        },
        backward=("part of an odd head", "far positions"),
        wrong_types={
            "frequencies must have at most D / 2 = 3 entries, got 4": turned(1, 1, 7, pairs=4),
            "frequencies must be bfloat16 or float32, got float16": turned(1, 1, 8, pairs=4, frequency_type="float16"),
            r"x must have shape \[T, H, D\], with an even D unless frequencies": turned(1, 1, 7),
            "theta must be positive and finite, got 0.0": turned(1, 1, 8, theta=0),
            r"positions must have shape \[T\] with T = 2": lambda d: Args(d.floats(2, 1, 8), d.ints(5, 3)),
            "positions must be int32 or int64": lambda d: Args(d.floats(2, 1, 8), d.floats(2)),
        },
    )
]
