"""Attention over a padded batch, with the arguments of `jax.nn.dot_product_attention`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.arguments import as_static, broadcasts_to
from jax_ops._core.slow_path import warn_on_gpu
from jax_ops._core.values import lengths_outside
from jax_ops.ops.attention.form import Form, Operand
from jax_ops.ops.attention.forward import Attention, WithLse
from jax_ops.ops.attention.padded_reference import attend_padded
from jax_ops.ops.attention.schedule import padded_schedule
from jax_ops.ops.attention.variant import Variant, WindowSize, check_head_groups

_NAME = "dot_product_attention"
_DENSE_WARNING = (
    f"{_NAME}: a dense bias or mask takes the slower jnp twin, whose memory is quadratic in the length. The kernels"
    " serve lengths, is_causal, local_window_size, relative_bias and segment_ids (in Flax, mask=jax_ops.Segments(ids))"
)


def _faults(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths_q: Operand, lengths_k: Operand, *_: Operand, **attrs: float
) -> Iterator[Fault]:
    if lengths_q is not None:
        yield lengths_outside("query_seq_lengths", lengths_q, "S", q.shape[1])
    if lengths_k is not None:
        yield lengths_outside("key_value_seq_lengths", lengths_k, "Sk", k.shape[1])


_FORM = Form(
    _NAME,
    projections={"query": "B S H D", "key": "B Sk G D", "value": "B Sk G D"},
    layout=["query_seq_lengths: Index[B]?", "key_value_seq_lengths: Index[B]?", "segment_ids: Index[B S]?"],
    query_axes="B S",
    seed_axes="B H",
    twin=attend_padded,
    schedule=lambda q, k, v, *layout, **how: padded_schedule(
        *layout, batch=len(q), queries=q.shape[1], keys=k.shape[1], **how
    ),
    independent=["B", "H G"],
)
_ATTENTION = Attention(_FORM, _faults)


def _dense_reference(*operands: Operand, **attrs: Any) -> WithLse:
    *others, bias, mask = operands
    return _FORM.reference(*others, bias=bias, mask=mask, **attrs)


# It has no handler. The factory still checks it, and keeps it sharded.
_DENSE = Op(
    "dense_attention",
    f"{_FORM.operand_terms}, bias: F32[B H S Sk]?, mask: Bool[B H S Sk]? -> {_FORM.out_term}, {_FORM.log_sum_exp_term}",
    _dense_reference,
    independent=_FORM.independent,
    check=lambda problem: check_head_groups(_NAME, problem["H"], problem["G"]),
    faults=_faults,
    label=_NAME,
)


def _batched(name: str, heads: jax.Array) -> jax.Array:
    if np.ndim(heads) not in (3, 4):
        raise ValueError(
            f"{_NAME}: {name} must have shape [B, length, heads, D], with or without B, got {np.shape(heads)}"
        )
    return heads if np.ndim(heads) == 4 else jnp.asarray(heads)[None]


def _narrow_ids(ids: jax.Array) -> jax.Array:
    """Ids with the same runs that fit int32. Clipped like other indices, two large ones would become one segment."""
    if ids.dtype.kind not in "iu" or np.can_cast(ids.dtype, np.int32) or ids.ndim != 2:
        return ids
    starts_run = jnp.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)
    return jnp.where(ids == 0, 0, starts_run.cumsum(1, dtype=jnp.int32))


def _checked_ids(segment_ids: jax.Array, queries: int, keys: int, is_batched: bool) -> jax.Array:
    if queries != keys:
        raise ValueError(f"{_NAME}: segment_ids need as many keys as queries, got {keys} keys and {queries} queries")
    ids = segment_ids if isinstance(segment_ids, jax.Array) else np.asarray(segment_ids)
    return _narrow_ids(ids[None] if ids.ndim == 1 and not is_batched else ids)


def _for_each_score(name: str, dense: ArrayLike, scores_shape: tuple[int, ...]) -> jax.Array:
    shape = np.shape(dense)
    if not broadcasts_to(shape, scores_shape):
        raise ValueError(f"{_NAME}: {name} must broadcast to [B, H, S, Sk] = {scores_shape}, got {shape}")
    return jnp.broadcast_to(jnp.asarray(dense), scores_shape)


def _attend_with_dense(
    query: jax.Array,
    key: jax.Array,
    *value_and_layout: Operand,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    variant: Variant,
    implementation: Implementation,
) -> WithLse:
    if implementation == "kernel":
        raise NotImplementedError(f"{_NAME}: no kernel, because the {'mask' if bias is None else 'bias'} is dense")
    if implementation is None:
        query, implementation = warn_on_gpu(query, _DENSE_WARNING), "reference"
    batch, queries, heads, _ = np.shape(query)
    scores_shape = (batch, heads, queries, np.shape(key)[1])
    bias = None if bias is None else _for_each_score("bias", jnp.asarray(bias, jnp.float32), scores_shape)
    mask = None if mask is None else _for_each_score("mask", mask, scores_shape)
    operands = query, key, *value_and_layout, *variant.tables, variant.dropout_seeds, bias, mask
    return _DENSE(*operands, implementation=implementation, **variant.attrs)


# For the overloads, which tell a type checker what `return_lse` and `return_residual` do to the result.
class _Keywords(TypedDict, total=False):
    scale: float | None
    is_causal: bool
    query_seq_lengths: jax.Array | None
    key_value_seq_lengths: jax.Array | None
    segment_ids: jax.Array | None
    local_window_size: WindowSize
    softcap: float | None
    alibi_slopes: jax.Array | None
    relative_bias: jax.Array | None
    sinks: jax.Array | None
    dropout_rate: float
    dropout_key: jax.Array | None
    broadcast_dropout: bool
    implementation: Implementation


@overload
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_lse: Literal[False] = False,
    return_residual: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> WithLse: ...
@overload
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> WithLse: ...
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: jax.Array | None = None,
    key_value_seq_lengths: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
    local_window_size: WindowSize = None,
    softcap: float | None = None,
    alibi_slopes: jax.Array | None = None,
    relative_bias: jax.Array | None = None,
    sinks: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    broadcast_dropout: bool = False,
    return_lse: bool = False,
    return_residual: bool = False,
    implementation: Implementation = None,
) -> jax.Array | WithLse:
    """Attention over a padded batch, or over one entry, without the axis `B`.

    It gives what `jax.nn.dot_product_attention` does, but zeros in padding and for a query that sees no key. The
    kernels read the operands in place, skip padding and other segments, and need memory linear in the tokens. The batch
    and the heads stay sharded.

    Query `i` stands at key `i`, and query head `h` reads key head `h // (H // G)`. Over the keys `j` that it sees:

        s[j] = softcap * tanh(scale * dot(query[i], key[j]) / softcap)
               - alibi_slopes[h] * abs(j - i) + relative_bias[h, clip(j - i, -R, R) + R] + bias[h, i, j]
        lse  = log(sum(exp(s)) + exp(sinks[h]))
        out  = sum(exp(s[j] - lse) * value[j])

    Args:
        query: `[B, S, H, D]`.
        key: `[B, Sk, G, D]`, where `G` divides `H`.
        value: `[B, Sk, G, D]`.
        bias: Broadcasts to `[B, H, S, Sk]`, and gets a gradient. This and `mask` have no kernel: they take the twin,
            whose memory is quadratic, and warn of that once on a GPU unless `implementation="reference"`.
        mask: Booleans that broadcast to `[B, H, S, Sk]`. Keeps the keys where it is true.
        scale: By default, `1 / sqrt(D)`.
        is_causal: Keeps the keys `j <= i`.
        query_seq_lengths: `[B]`. The queries from there on are padding.
        key_value_seq_lengths: `[B]`. The same for the keys.
        segment_ids: Integers `[B, S]`, where `Sk = S`. A token sees its own run of equal ids, so an id that comes back
            later starts a new segment. Id 0 is padding, wherever it stands.
        local_window_size: `(left, right)`, or one number for both. Keeps the keys `i - left <= j <= i + right`.
        softcap: A positive number. Without it, scores are not capped.
        alibi_slopes: `[H]`. This and the next two get gradients, and may be float32 beside 16-bit operands.
        relative_bias: `[H, 2R + 1]`.
        sinks: `[H]`, one more logit in each softmax, which has no value.
        dropout_rate: The share of the probabilities to drop. It does not change `lse`.
        dropout_key: A key of `jax.random`, which decides the mask.
        broadcast_dropout: Whether all heads and all entries of the batch share one dropout mask.
        return_lse: Also returns `lse`, in float32. Gradients flow through it.
        return_residual: Also returns `lse` as `jax.nn` does: in the queries' type, and with no gradient.

    Returns:
        `out[B, S, H, D]`, or the pair of it and `lse[B, S, H]`, which is `-inf` in padding and where the sum is 0.
    """
    return_lse = as_static(_NAME, "return_lse", return_lse)
    return_residual = as_static(_NAME, "return_residual", return_residual)
    if return_lse and return_residual:
        raise ValueError(f"{_NAME}: return_lse and return_residual are two forms of one result; ask for one of them")
    is_batched = np.ndim(query) == 4
    query, key, value = _batched("query", query), _batched("key", key), _batched("value", value)
    batch, queries, heads, _ = np.shape(query)
    if segment_ids is not None:
        segment_ids = _checked_ids(segment_ids, queries, np.shape(key)[1], is_batched)
    variant = Variant.from_keywords(
        _NAME,
        query,
        scale=scale,
        causal=as_static(_NAME, "is_causal", is_causal),
        local_window_size=local_window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        relative_bias=relative_bias,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        seed_shape=(1, 1) if as_static(_NAME, "broadcast_dropout", broadcast_dropout) else (batch, heads),
    )
    if variant.dropout_seeds is not None:
        variant = dataclasses.replace(variant, dropout_seeds=jnp.broadcast_to(variant.dropout_seeds, (batch, heads)))

    arrays = query, key, value, query_seq_lengths, key_value_seq_lengths, segment_ids
    wants_lse = return_lse or return_residual
    results: jax.Array | WithLse
    if bias is None and mask is None:
        results = _ATTENTION(*arrays, variant=variant, return_lse=wants_lse, implementation=implementation)
    else:
        both = _attend_with_dense(*arrays, bias=bias, mask=mask, variant=variant, implementation=implementation)
        results = both if wants_lse else both[0]
    if return_residual:
        out, log_sum_exp = results
        results = out, jax.lax.stop_gradient(log_sum_exp).astype(out.dtype)
    return results if is_batched else jax.tree.map(lambda result: result[0], results)


ref_dot_product_attention = twin(dot_product_attention)
