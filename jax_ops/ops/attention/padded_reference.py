"""Attention over a padded batch in plain jnp."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_ops.ops.attention.form import Operand
from jax_ops.ops.attention.reference import attend_densely
from jax_ops.ops.attention.variant import Variant


def _is_real(width: int, length: Operand, ids: Operand) -> jax.Array:
    real = jnp.arange(width) < (width if length is None else length)
    return real if ids is None else real & (ids != 0)


def _run_starts(ids: jax.Array) -> jax.Array:
    """For each token, where its run of equal ids begins."""
    return jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1), jnp.arange(len(ids)), 0))


def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all(-1)


def _spoiled_queries(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """`[Sq, H]`: whether a query and a key that it sees have a NaN or an infinity between them."""
    group = q.shape[1] // max(1, k.shape[1])
    finite_keys = jnp.repeat(_is_finite(k) & _is_finite(v), group, axis=1)
    finite_pairs = _is_finite(q).T[:, :, None] & finite_keys.T[:, None, :]
    return (visible & ~finite_pairs).any(-1).T


def _attend_entry(
    variant: Variant,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    length_q: Operand,
    length_k: Operand,
    ids: Operand,
    bias: Operand,
    mask: Operand,
) -> tuple[jax.Array, jax.Array]:
    rows, places = jnp.arange(len(q)), jnp.arange(len(k))
    ahead = places - rows[:, None]
    real_q, real_k = _is_real(len(q), length_q, ids)[:, None], _is_real(len(k), length_k, ids)[:, None]
    visible = real_q & real_k.T & variant.window.contains(ahead)
    if ids is not None:
        starts = _run_starts(ids)
        visible &= starts[:, None] == starts
        places -= starts
    if mask is not None:
        visible &= mask

    # A dense product carries a NaN across a weight of zero, into other segments. So it gets finite values only, and
    # the queries that did see a NaN are given theirs afterwards. The factor gives their gradients one too.
    def finite(x: jax.Array, real: jax.Array) -> jax.Array:
        return jnp.where((real & _is_finite(x))[..., None], x, 0)

    spoiled = _spoiled_queries(q, k, v, visible)
    q = finite(q * jnp.where(spoiled, jnp.nan, 1).astype(q.dtype)[..., None], real_q)
    out, log_sum_exp = attend_densely(
        q, finite(k, real_k), finite(v, real_k), variant, ahead, visible, rows, places, bias
    )
    out = jnp.where(spoiled[..., None], jnp.nan, out)
    log_sum_exp = jnp.where(spoiled, jnp.nan, log_sum_exp)
    return jnp.where(real_q[..., None], out, 0), jnp.where(real_q, log_sum_exp, -jnp.inf)


def attend_padded(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths_q: Operand,
    lengths_k: Operand,
    segment_ids: Operand,
    variant: Variant,
    *,
    bias: Operand = None,
    mask: Operand = None,
) -> tuple[jax.Array, jax.Array]:
    """The result, and the log-sum-exp `[B, S, H]`. `bias` and `mask` are `[B, H, S, Sk]`."""

    def attend(seeds: Operand, q: jax.Array, k: jax.Array, v: jax.Array, *rest: Operand) -> tuple[jax.Array, jax.Array]:
        return _attend_entry(dataclasses.replace(variant, dropout_seeds=seeds), q, k, v, *rest)

    return jax.vmap(attend)(variant.dropout_seeds, q, k, v, lengths_q, lengths_k, segment_ids, bias, mask)
