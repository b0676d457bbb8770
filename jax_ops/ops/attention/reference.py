"""Attention in plain jnp. The packed twin pads, attends densely, and packs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_ops.ops.attention.variant import Variant
from jax_ops.ops.linear.reference import matmul_precision
from jax_ops.ops.ragged.batch import locate_rows, pack_rows, pad_rows


def contract(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product with sums and result in float32."""
    return jnp.einsum(subscripts, a, b, precision=matmul_precision(), preferred_element_type=jnp.float32)


def attend_densely(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    variant: Variant,
    ahead: jax.Array,
    allowed: jax.Array,
    rows: jax.Array,
    places: jax.Array,
    bias: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """One entry of a batch, `q[Sq, H, D]` over `k, v[Sk, G, D]`: the result, and the log-sum-exp `[Sq, H]`.

    Args:
        ahead: `[Sq, Sk]`, each key's position less each query's.
        allowed: The pairs that the layout leaves for the window to choose from. It broadcasts to `[H, Sq, Sk]`.
        rows, places: `[Sq]` and `[Sk]`, for the dropout mask.
        bias: Added to the scores last. It broadcasts to `[H, Sq, Sk]`.
    """
    group = q.shape[1] // max(1, k.shape[1])
    k, v = (jnp.repeat(x, group, axis=1) for x in (k, v))
    scores = variant.scores(contract("qhd,khd->hqk", q, k), ahead)
    if bias is not None:
        scores += bias.astype(jnp.float32)
    probabilities, log_sum_exp = variant.softmax(scores, ahead, allowed)
    weights = variant.dropped(probabilities, rows, places).astype(v.dtype)
    return contract("hqk,khd->qhd", weights, v).astype(v.dtype), log_sum_exp.T


def _scale_sequences(packed: jax.Array, offsets: jax.Array, factors: jax.Array) -> jax.Array:
    """Each sequence of `packed[T, ...]` times its factor in `factors[B]`. Spare rows stay as they are."""
    row_factors = jnp.append(factors, 1).astype(packed.dtype)[locate_rows(offsets, len(packed))[0]]
    return packed * jnp.expand_dims(row_factors, range(1, packed.ndim))


def _attend_sequence(
    variant: Variant,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first_row: jax.Array,
    length_q: jax.Array,
    length_k: jax.Array,
    nan_if_cut: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    tables = jax.tree.map(lambda table: nan_if_cut * table.astype(jnp.float32), variant.tables)
    query, key = jnp.arange(len(q)), jnp.arange(len(k))
    ahead = key - (query[:, None] + length_k - length_q)
    exists = (query[:, None] < length_q) & (key < length_k)
    return attend_densely(q, k, v, dataclasses.replace(variant, tables=tables), ahead, exists, first_row + query, key)


def attend_packed(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    offsets_q: jax.Array,
    offsets_k: jax.Array,
    variant: Variant,
    *,
    max_seq_len_q: int,
    max_seq_len_k: int,
) -> tuple[jax.Array, jax.Array]:
    """The result, and the log-sum-exp `[Tq, H]`.

    Padding cuts a sequence that is longer than its stated maximum, so such a one gives NaN. That is a factor on the
    operands and on the results, because a `where` would leave their derivatives finite.
    """
    rows, lengths_q, lengths_k = len(q), jnp.diff(offsets_q), jnp.diff(offsets_k)
    is_cut = (lengths_q > max_seq_len_q) | (lengths_k > max_seq_len_k)
    nan_if_cut = jnp.where(is_cut, jnp.float32(jnp.nan), jnp.float32(1))

    def pad(x: jax.Array, offsets: jax.Array, longest: int) -> jax.Array:
        # At least one row, because an empty array would carry no NaN into the derivatives.
        return pad_rows(_scale_sequences(x, offsets, nan_if_cut), offsets, max(1, min(longest, len(x))))

    def pack(x: jax.Array, fill: float) -> jax.Array:
        return _scale_sequences(pack_rows(x, offsets_q, rows, fill), offsets_q, nan_if_cut)

    q, k, v = pad(q, offsets_q, max_seq_len_q), pad(k, offsets_k, max_seq_len_k), pad(v, offsets_k, max_seq_len_k)
    attend = jax.vmap(functools.partial(_attend_sequence, variant))
    out, log_sum_exp = attend(q, k, v, offsets_q[:-1], lengths_q, lengths_k, nan_if_cut)
    return pack(out, 0), pack(log_sum_exp, -jnp.inf)


def attend_fused(
    qkv: jax.Array, offsets: jax.Array, variant: Variant, *, H: int, G: int, max_seq_len: int
) -> tuple[jax.Array, jax.Array]:
    q, k, v = jnp.split(qkv, [H, H + G], axis=1)
    return attend_packed(q, k, v, offsets, offsets, variant, max_seq_len_q=max_seq_len, max_seq_len_k=max_seq_len)
