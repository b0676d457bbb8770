"""Rotary position embeddings.

At position 100,000 a float32 angle has only two decimals. So a frequency travels as a float32 and the remainder of its
rounding, and neither kernel nor twin rounds a whole angle.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Implementation, Op, Problem, twin
from jax_ops._core.arguments import as_real

Frequencies = jax.Array | np.ndarray | Sequence[float]

_HALF_OF_THE_BITS = 12  # of a float32's significand: the product of two such numbers is exact


def _cosines_and_sines(
    positions: jax.Array, frequencies: jax.Array, remainders: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """`[T, 1, F]` each, from three turns in a row: two by exact products, and one by the little that is left."""
    positions, frequencies = positions[:, None, None], frequencies.astype(jnp.float32)
    coarse = jax.lax.reduce_precision(jax.lax.stop_gradient(frequencies), 8, _HALF_OF_THE_BITS - 1)
    rest = positions * (frequencies - coarse)
    if remainders is not None:  # a product of its own, because XLA would add constants to `frequencies` first
        rest += positions * remainders
    low_bits = positions & (2**_HALF_OF_THE_BITS - 1)
    cos, sin = jnp.cos(rest), jnp.sin(rest)
    for angle in (low_bits * coarse, (positions - low_bits) * coarse):
        cos, sin = _turn(cos, sin, jnp.cos(angle), jnp.sin(angle))
    return jax.lax.optimization_barrier((cos, sin))  # or XLA computes them again for each head


def _turn(first: jax.Array, second: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, jax.Array]:
    return first * cos - second * sin, second * cos + first * sin


def _rope(
    x: jax.Array, positions: jax.Array, frequencies: jax.Array, remainders: jax.Array | None, *, backward: bool = False
) -> jax.Array:
    cos, sin = _cosines_and_sines(positions, frequencies, remainders)
    first, second, kept = jnp.split(x.astype(jnp.float32), [len(frequencies), 2 * len(frequencies)], axis=-1)
    return jnp.concatenate([*_turn(first, second, cos, -sin if backward else sin), kept], axis=-1).astype(x.dtype)


def _check(problem: Problem) -> None:
    if 2 * problem["F"] > problem["D"]:
        raise ValueError(f"rope: frequencies must have at most D / 2 = {problem['D'] // 2} entries, got {problem['F']}")


_SIGNATURE = "x: Float[T H D], positions: Index[T], frequencies: Weight[F], remainders: F32[F]? -> Float[T H D]"
_ROPE = Op("rope", _SIGNATURE, _rope, independent=["T", "H"], check=_check)
_ROPE_BACKWARD = Op("rope_backward", _SIGNATURE, functools.partial(_rope, backward=True), independent=["T", "H"])


def _rope_backward(
    x: jax.Array,
    positions: jax.Array,
    frequencies: jax.Array,
    remainders: jax.Array | None,
    cotangent: jax.Array,
    *,
    implementation: Implementation,
) -> tuple[jax.Array | None, ...]:
    d_x = _ROPE_BACKWARD(cotangent, positions, frequencies, remainders, implementation=implementation)
    _, pull_back = jax.vjp(lambda frequencies: _rope(x, positions, frequencies, remainders), frequencies)
    (d_frequencies,) = pull_back(cotangent)  # dead code unless they are learned
    return d_x, None, d_frequencies, d_frequencies


_ROPE.define_vjp(_rope_backward)


def _default_frequencies(x: jax.Array, theta: float) -> np.ndarray:
    theta = as_real("rope", "theta", theta)
    if not 0 < theta < math.inf:
        raise ValueError(f"rope: theta must be positive and finite, got {theta}")
    shape = np.shape(x)
    if len(shape) != 3 or shape[2] % 2:
        raise ValueError(f"rope: x must have shape [T, H, D], with an even D unless frequencies are given, got {shape}")
    return theta ** -np.linspace(0, 1, shape[2] // 2, endpoint=False)


def _with_remainders(frequencies: Frequencies) -> tuple[Frequencies, np.ndarray | None]:
    """Only float64 numbers on the host have any."""
    if isinstance(frequencies, jax.Array) or (exact := np.asarray(frequencies)).dtype != np.float64:
        return frequencies, None
    rounded = exact.astype(np.float32)
    return rounded, (exact - rounded).astype(np.float32)


def rope(
    x: jax.Array,
    positions: jax.Array,
    *,
    theta: float = 10000.0,
    frequencies: Frequencies | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Rotary position embedding. With `a = positions[t] * frequencies[i]`, for each `i < F` and in each head:

        out[i]     = x[i] * cos(a) - x[i + F] * sin(a)
        out[i + F] = x[i] * sin(a) + x[i + F] * cos(a)

    Elements from `2F` on are kept. The angle is not rounded to float32, so far positions are as exact as near ones.

    Args:
        x: `[T, H, D]`.
        positions: Integers `[T]`, such as a `Ragged`'s `position_ids`. A negative one turns the other way.
        theta: Static. It gives the default frequencies, `theta ** (-arange(D / 2) / (D / 2))`, which need an even `D`.
        frequencies: `[F]` with `2F <= D`, in radians a position, in place of `theta`'s. Of `x`'s type, float32, or
            NumPy's float64. They get a gradient.

    Returns:
        An array like `x`.
    """
    if frequencies is None:
        frequencies = _default_frequencies(x, theta)
    return _ROPE(x, positions, *_with_remainders(frequencies), implementation=implementation)


ref_rope = twin(rope)
