"""Causal attention over packed prompts, then one more token through the key/value cache."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops

HEADS, KV_HEADS, SIZE, CAPACITY = 4, 2, 32, 16
rng = np.random.default_rng(0)
lengths = jnp.array([3, 9])  # the last token of each sequence plays the new one
offsets = jax_ops.batch_offsets(lengths)
q, k, v = (rng.standard_normal((12, heads, SIZE), np.float32) for heads in (HEADS, KV_HEADS, KV_HEADS))
prefilled = jax_ops.varlen_attention(q, k, v, offsets, max_seq_len_q=9, causal=True)


@jax.jit(donate_argnums=(0, 1))  # donated caches are updated in place
def step(k_cache: jax.Array, v_cache: jax.Array, cached: jax.Array, *token: jax.Array) -> tuple[jax.Array, ...]:
    q, k, v = token
    k_cache, v_cache = jax_ops.kv_append(k_cache, k[:, None], cached), jax_ops.kv_append(v_cache, v[:, None], cached)
    return k_cache, v_cache, jax_ops.decode_attention(q, k_cache, v_cache, cached + 1)


last = np.asarray(offsets[1:] - 1)
earlier = jax_ops.batch_offsets(lengths - 1)
caches = (jax_ops.jagged_to_padded_dense(np.delete(x, last, 0), earlier, CAPACITY) for x in (k, v))
k_cache, v_cache, decoded = step(*caches, lengths - 1, q[last], k[last], v[last])
print("prefilled:", prefilled.shape, "cache:", k_cache.shape, "decoded:", decoded.shape)
np.testing.assert_allclose(decoded, prefilled[last], atol=1e-5)
