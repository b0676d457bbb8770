"""Builds BLOOM's attention biases one decoding step at a time, in a loop that stays on the device."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops

HEADS, STEPS = 3, 4
slopes = jax_ops.alibi_slopes(HEADS)


def step(position: jax.Array, biases: jax.Array) -> jax.Array:
    positions = jnp.full(1, position)
    biases, _ = jax_ops.set_alibi_mask_value(biases, jnp.array([False]), positions, slopes, positions)
    return biases


biases = jax.lax.fori_loop(0, STEPS, step, jnp.zeros((1, HEADS, 1, STEPS)))
print("slopes:", slopes, "biases:", biases[0, :, 0], sep="\n")

# The attention ops need no such array: they take the slopes, and give the same weights.
q, k, v = jnp.zeros((1, HEADS, 32)), jnp.zeros((1, STEPS, 1, 32)), jnp.eye(STEPS, 32)[None, :, None]
weights = jax_ops.decode_attention(q, k, v, jnp.array([STEPS]), alibi_slopes=slopes)[..., :STEPS]
np.testing.assert_allclose(weights, jax.nn.softmax(biases[:, :, 0]), atol=1e-6)
