"""Packed attention in plain jnp: pad, attend densely, pack."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ops.ops.linear_reference import matmul_precision
from jax_ops.ops.packed import locate_rows, pack_rows, pad_rows


def masked_softmax(scores: jax.Array, visible: jax.Array) -> jax.Array:
    """Softmax over the visible part of the last axis; zeros elsewhere, and where nothing is visible."""
    scores = jnp.where(visible, scores, -jnp.inf)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def dropout_keeps(seeds: jax.Array, rows: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    """Whether a probability survives, given its head's seed, packed query row and key position.

    `Dropout` in ffi/attention/problem.h computes the same hash.
    """

    def mix(x: jax.Array) -> jax.Array:
        x = (x ^ (x >> 16)) * jnp.uint32(0x7FEB352D)
        x = (x ^ (x >> 15)) * jnp.uint32(0x846CA68B)
        return x ^ (x >> 16)

    row_seeds = mix(seeds ^ mix(rows.astype(jnp.uint32)))
    return mix(row_seeds + keys.astype(jnp.uint32) * jnp.uint32(0x9E3779B9)) >> 8 >= int(rate * 2**24)


def _scale_sequences(packed: jax.Array, offsets: jax.Array, factors: jax.Array) -> jax.Array:
    """Each sequence of `packed[T, H, D]` times its factor in `factors[B]`. Spare rows stay as they are."""
    segments = locate_rows(offsets, len(packed))[0]
    return packed * jnp.append(factors, 1).astype(packed.dtype)[segments, None, None]


def attend_with_lse(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    offsets_q: jax.Array,
    offsets_k: jax.Array,
    slopes: jax.Array | None,
    seeds: jax.Array | None,
    *,
    max_seq_len_q: int,
    max_seq_len_k: int,
    scale: float,
    causal: bool,
    dropout_rate: float,
) -> tuple[jax.Array, jax.Array]:
    """The result, and for the backward kernel the log of each softmax's denominator, `[H, Tq]`.

    Padding cuts a sequence that is longer than its stated maximum, so such a one gives NaN. That is a factor on the
    operands and on the result, because a `where` would leave their derivatives finite.
    """
    (rows, heads, _), group = q.shape, q.shape[1] // max(1, k.shape[1])
    is_cut = (jnp.diff(offsets_q) > max_seq_len_q) | (jnp.diff(offsets_k) > max_seq_len_k)
    nan_if_cut = jnp.where(is_cut, jnp.float32(jnp.nan), jnp.float32(1))
    q = _scale_sequences(q, offsets_q, nan_if_cut)
    k, v = (_scale_sequences(x, offsets_k, nan_if_cut) for x in (k, v))

    # At least one row, because an empty array would carry no NaN into the derivatives.
    padded_q, padded_k = max(1, min(max_seq_len_q, rows)), max(1, min(max_seq_len_k, len(k)))
    q = pad_rows(q, offsets_q, padded_q)
    k, v = (jnp.repeat(pad_rows(x, offsets_k, padded_k), group, axis=2) for x in (k, v))
    # From here on, arrays broadcast to [B, H, Sq, Sk].
    length_q, length_k = (jnp.diff(offsets)[:, None, None, None] for offsets in (offsets_q, offsets_k))
    query, key = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    distance = query + length_k - length_q - key
    exact: dict[str, Any] = {"precision": matmul_precision(), "preferred_element_type": jnp.float32}

    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, **exact)
    if slopes is not None:
        slopes = nan_if_cut[:, None] * slopes.astype(jnp.float32)
        scores -= slopes[:, :, None, None] * abs(distance).astype(jnp.float32)
    visible = (key < length_k) & (query < length_q) & ((distance >= 0) | (not causal))
    weights = masked_softmax(scores, visible)
    if seeds is not None:
        keeps = dropout_keeps(seeds.reshape(heads, 1, 1), offsets_q[:-1, None, None, None] + query, key, dropout_rate)
        weights = jnp.where(keeps, weights / (1 - dropout_rate), 0)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v, **exact).astype(v.dtype)
    lse = jax.nn.logsumexp(jnp.where(visible, jax.lax.stop_gradient(scores), -jnp.inf), axis=-1)
    out = _scale_sequences(pack_rows(out, offsets_q, rows), offsets_q, nan_if_cut)
    return out, pack_rows(lse.mT, offsets_q, rows, -jnp.inf).T


def attend_qkv_with_lse(
    qkv: jax.Array, offsets: jax.Array, *extras: Any, H: int, G: int, max_seq_len: int, **attrs: Any
) -> tuple[jax.Array, jax.Array]:
    q, k, v = jnp.split(qkv, [H, H + G], axis=1)
    limits: dict[str, Any] = {"max_seq_len_q": max_seq_len, "max_seq_len_k": max_seq_len}
    return attend_with_lse(q, k, v, offsets, offsets, *extras, **limits | attrs)


def attend(*operands: Any, **attrs: Any) -> jax.Array:
    return attend_with_lse(*operands, **attrs)[0]


def attend_qkv(*operands: Any, **attrs: Any) -> jax.Array:
    return attend_qkv_with_lse(*operands, **attrs)[0]
