"""Prefills each distinct prompt of a batch once, and hands the results back to every row and beam."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops

table, positions = np.random.default_rng(0).standard_normal((2, 10, 8), np.float32)
ids = jnp.array([[4, 2, 0, 0], [7, 1, 3, 5], [4, 2, 9, 9], [7, 1, 3, 5]])
lengths = jnp.array([2, 4, 2, 4])


def prefill(hidden: jax.Array, mask: jax.Array, lengths: jax.Array) -> jax.Array:
    """Stands in for a model: each token sums those that it may see."""
    return jax_ops.last_token_hidden_state(jnp.where(mask[..., None], hidden[:, None], 0).sum(2), lengths)


hidden, _ = jax_ops.gpt_embedding(table, positions, ids)
mask = jax_ops.build_decoder_attention_mask(lengths, max_seq_len=4)
shared, batch_to_compact, compact_to_batch, count = jax_ops.find_context_dups(ids, lengths)
print(f"{count} distinct prompts; each row's first equal: {shared}")

compact = jax_ops.compact_inputs(hidden, mask, lengths, compact_to_batch[:count])
states = jax_ops.uncompact_outputs(prefill(*compact), batch_to_compact)
np.testing.assert_allclose(states, prefill(hidden, mask, lengths), atol=1e-6)

beam_ids, beam_lengths = jax_ops.tile_gpt_inputs(ids, lengths, beam_width=2)
padding = jax_ops.mask_padding_tokens(jnp.zeros((4, 2, 6), bool), beam_lengths, max_input_length=4)
print("beams:", beam_ids.shape, "cache slots to ignore:", padding[:, 0].astype(int), sep="\n")
