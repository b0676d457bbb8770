"""A one-layer question-answering model on two packed texts, from the BERT ops and attention alone."""

import jax
import jax.numpy as jnp

import jax_ops

HEADS, HEAD_SIZE, HIDDEN = 2, 32, 64
SHAPES = {"tokens": (100, HIDDEN), "positions": (16, HIDDEN), "types": (2, HIDDEN)}
SHAPES |= {"qkv": (HIDDEN, 3 * HIDDEN), "output": (HIDDEN, HIDDEN), "span": (HIDDEN, 2)}


@jax.jit
def span_logits(weights: dict[str, jax.Array], ids: jax_ops.Ragged) -> tuple[jax.Array, jax.Array]:
    one, zero = jnp.ones(HIDDEN), jnp.zeros(HIDDEN)
    tables = weights["tokens"], weights["positions"], weights["types"]
    hidden = jax_ops.bert_embedding(*tables, one, zero, ids.values, ids.position_ids, jnp.zeros_like(ids.values))
    qkv = (hidden @ weights["qkv"]).reshape(-1, 3 * HEADS, HEAD_SIZE)
    attended = jax_ops.varlen_attention_qkv(qkv, ids.offsets, max_seq_len=ids.max_len).reshape(-1, HIDDEN)
    mixed = jax_ops.bert_linear_residual(attended, weights["output"], zero, hidden)
    hidden = jax_ops.bert_add_norm(jax.nn.gelu(mixed), mixed, one, zero)
    return jax_ops.bert_unpack_start_end_logits(hidden @ weights["span"], ids.offsets, ids.max_len)


weights = {name: 0.1 * jax.random.normal(jax.random.key(i), shape) for i, (name, shape) in enumerate(SHAPES.items())}
ids = jax_ops.Ragged.from_list([[5, 17, 42], [8, 9, 10, 11, 12, 13, 14]], capacity=16)
start, end = span_logits(weights, ids)
print("logits:", start.shape, "best start:", start.argmax(1), "best end:", end.argmax(1))
assert (start.argmax(1) < ids.lengths).all()  # padding holds the lowest float, so it never wins
