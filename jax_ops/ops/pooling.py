"""One vector for each sequence of a packed batch."""

import jax
import jax.numpy as jnp

from jax_ops._core import Implementation, Op
from jax_ops._core.values import wrong_offsets
from jax_ops.ops.packed import locate_rows


def _pool(values: jax.Array, offsets: jax.Array, *, maximum: bool) -> jax.Array:
    lengths, segments = jnp.diff(offsets)[:, None], locate_rows(offsets, len(values))[0]
    values = jnp.where(segments[:, None] < len(lengths), values, 0).astype(jnp.float32)
    if maximum:
        return jnp.where(lengths > 0, jax.ops.segment_max(values, segments, len(lengths)), 0)
    return jax.ops.segment_sum(values, segments, len(lengths)) / jnp.maximum(lengths, 1)


_POOL = Op(
    "pool_sequences",
    "values: Float[T E], offsets: Index[B+1] -> F32[B E]",
    _pool,
    independent=["E"],
    faults=lambda values, offsets, *, maximum: wrong_offsets("offsets", offsets, len(values)),
)


def pool_sequences(
    values: jax.Array, offsets: jax.Array, *, maximum: bool = False, implementation: Implementation = None
) -> jax.Array:
    """float32 `[B, E]`: the mean, or the maximum, of each sequence of `values[T, E]`; zeros for an empty one."""
    return _POOL(values, offsets, maximum=maximum, implementation=implementation)
