"""Joining and splitting thousands of arrays in linear time.

XLA compiles one concatenation in time that is quadratic in its operands, so long lists go through a tree of short ones.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

_GROUP = 64


def concatenate_many(arrays: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """`jnp.concatenate(arrays, axis)`."""
    if len(arrays) <= _GROUP:
        return jnp.concatenate(arrays, axis)
    dtype = jnp.result_type(*arrays)  # of the whole list, so that no member is rounded twice
    joined = [jnp.concatenate(arrays[i : i + _GROUP], axis, dtype) for i in range(0, len(arrays), _GROUP)]
    return concatenate_many([_kept_apart(group) for group in joined], axis)


def split_many(array: jax.Array, sizes: Sequence[int], axis: int = 0) -> list[jax.Array]:
    """`jax.lax.split(array, sizes, axis)`, whose gradient is a concatenation."""
    if len(sizes) <= _GROUP:
        return list(jax.lax.split(array, sizes, axis)) if sizes else []
    groups = [sizes[i : i + _GROUP] for i in range(0, len(sizes), _GROUP)]
    parts = split_many(array, [sum(group) for group in groups], axis)
    pieces: list[jax.Array] = []
    for part, group in zip(parts, groups, strict=True):
        pieces += jax.lax.split(_kept_apart(part), group, axis)
    return pieces


def _kept_apart(group: jax.Array) -> jax.Array:
    """Within one program, XLA would merge the tree into one concatenation again."""
    return jax.lax.optimization_barrier(group) if isinstance(group, jax.core.Tracer) else group
