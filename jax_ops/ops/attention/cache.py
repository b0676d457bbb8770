"""The key/value cache of a decoder."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops.ops import costs


def append_rows(cache: jax.Array, new: jax.Array, lengths: jax.Array) -> jax.Array:
    capacity, count = cache.shape[1], new.shape[1]
    starts = jnp.where(lengths < 0, capacity, jnp.minimum(lengths, capacity))

    def write(rows: jax.Array, added: jax.Array, start: jax.Array) -> jax.Array:
        return rows.at[start + jnp.arange(count)].set(added, mode="drop", unique_indices=True)

    # Mapped rather than indexed over the batch, and with unique rows, so that the gradient stays sharded.
    return jax.vmap(write)(cache, new, starts)


def _append_faults(cache: jax.Array, new: jax.Array, lengths: jax.Array) -> Iterator[Fault]:
    capacity, count = cache.shape[1], new.shape[1]
    yield Fault.where(lengths < 0, lengths, "lengths must not be negative, got {}")
    message = f"lengths holds {{}}, so {count} new rows pass the cache's capacity of {capacity}"
    yield Fault.where(lengths > capacity - count, lengths, message)


_KV_APPEND = Op(
    "kv_append",
    "cache: Data[B S G D], new: Data[B N G D], lengths: Index[B] -> Data[B S G D]",
    append_rows,
    independent=["B", "G"],
    aliases={"cache": 0},
    faults=_append_faults,
    prefer_reference=costs.few_bytes_appended,
)


def kv_append(
    cache: jax.Array, new: jax.Array, lengths: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`cache[b, lengths[b] + i] = new[b, i]`, with every other row kept.

    It costs only the rows written when the cache is donated or carried by a loop.

    Args:
        cache: `[B, S, G, D]`.
        new: `[B, N, G, D]`.
        lengths: Integers `[B]`, from 0 to `S - N`: the rows already in use.

    Returns:
        The new cache.
    """
    return _KV_APPEND(cache, new, lengths, implementation=implementation)


ref_kv_append = twin(kv_append)
