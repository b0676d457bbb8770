"""Dropout masks as a hash, which kernels make again wherever they need them; ffi/common/dropout.h has the same one.

It takes a tenth of the operations that JAX's generator spends on an element.
"""

import jax
import jax.numpy as jnp


def _mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * jnp.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * jnp.uint32(0x846CA68B)
    return x ^ (x >> 16)


def seeds_of_rows(seed: jax.Array, rows: jax.Array) -> jax.Array:
    return _mix(seed ^ _mix(rows.astype(jnp.uint32)))


def keeps(row_seeds: jax.Array, columns: jax.Array, rate: float) -> jax.Array:
    bits = _mix(row_seeds + columns.astype(jnp.uint32) * jnp.uint32(0x9E3779B9))
    return (bits >> 8) >= int(rate * 2**24)


def drop(x: jax.Array, row_seeds: jax.Array | None, rate: float) -> jax.Array:
    """Dropout of `x[..., E]`, given `row_seeds[...]`. A row's mask goes where the row goes, under any sharding."""
    if row_seeds is None:
        return x
    return jnp.where(keeps(row_seeds[..., None], jnp.arange(x.shape[-1]), rate), x / (1 - rate), 0)
