"""One decoding step for three requests whose caches differ in size, with one kernel call for each op."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops

HEADS, SIZE = 4, 32
rng = np.random.default_rng(0)


def random(*shape: int) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape), jnp.float32)


@jax.jit
def step(
    qkv: jax.Array, keys: list[jax.Array], values: list[jax.Array], lengths: jax.Array
) -> tuple[jax.Array, list[jax.Array], list[jax.Array], jax.Array]:
    """`qkv[3, HEADS, requests, SIZE]` holds each request's new token."""
    queries, new_keys, new_values = (jax_ops.split_batch(x, axis=1) for x in qkv)
    keys, _ = jax_ops.cat_direct_batch(keys, new_keys, lengths, axis=1)
    values, lengths = jax_ops.cat_direct_batch(values, new_values, lengths, axis=1)
    unused = [jnp.arange(cache.shape[1])[None] >= length for cache, length in zip(keys, lengths, strict=True)]
    return jax_ops.cat_batch(jax_ops.attention_batch(queries, keys, values, unused), axis=1), keys, values, lengths


qkv = random(3, HEADS, 3, SIZE)
keys, values = ([random(HEADS, capacity, SIZE) for capacity in (8, 50, 20)] for _ in range(2))
attended, keys, values, lengths = step(qkv, keys, values, jnp.array([3, 41, 0]))
print("attended:", attended.shape, "lengths:", lengths)

# The same attention in four steps, on the used part of each cache.
keys, values = ([cache[:, :length] for cache, length in zip(caches, lengths, strict=True)] for caches in (keys, values))
scores = jax_ops.matmul_transb_batch(jax_ops.split_batch(qkv[0], axis=1), keys)
weights = jax_ops.softmax_batch(jax_ops.mul_batch(scores, SIZE**-0.5))
np.testing.assert_allclose(jax_ops.cat_batch(jax_ops.matmul_batch(weights, values), axis=1), attended, atol=1e-5)
