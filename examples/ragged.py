"""A residual feed-forward block and its gradient on sequences of different lengths, with no padding."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops

rng = np.random.default_rng(0)
x = jax_ops.Ragged.from_list([rng.standard_normal((length, 8), np.float32) for length in (3, 0, 5)], capacity=12)
up, down = (0.1 * rng.standard_normal((8, 32), np.float32) for _ in range(2))


def block(up: jax.Array, x: jax_ops.Ragged) -> jax_ops.Ragged:
    wide = jax_ops.nested_addmm(jnp.zeros(32), x, up, activation="gelu")
    return jax_ops.nested_add(x, jax_ops.nested_linear(wide, down))


y = jax.jit(block)(up, x)
print("lengths:", y.lengths, "offsets:", jax_ops.batch_offsets(y.lengths))
print("padded:", jax_ops.jagged_to_padded_dense(y.values, y.offsets, y.max_len).shape)
print("padding:", jax_ops.nested_to_mask(y).astype(int), sep="\n")

# Whatever lies in the spare rows reaches neither a result nor a gradient.
gradient = jax.jit(jax.grad(lambda up, x: block(up, x).values.sum()))
spoiled = jax_ops.Ragged(x.values.at[8:].set(jnp.nan), x.offsets, x.max_len)
np.testing.assert_array_equal(gradient(up, spoiled), gradient(up, x))
