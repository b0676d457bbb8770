"""Attention inside each sequence of a packed batch."""

from collections.abc import Iterator
from typing import Any, Literal, Required, TypedDict, Unpack, overload

import jax
import numpy as np

from jax_ops._core import Fault, Implementation, twin
from jax_ops._core.arguments import as_static
from jax_ops._core.values import wrong_offsets
from jax_ops.ops.attention.form import Form, Operand
from jax_ops.ops.attention.forward import Attention, WithLse
from jax_ops.ops.attention.reference import attend_fused, attend_packed
from jax_ops.ops.attention.schedule import packed_schedule
from jax_ops.ops.attention.variant import Variant, WindowSize


def _split_faults(
    q: jax.Array, k: jax.Array, v: jax.Array, offsets_q: jax.Array, offsets_k: jax.Array, *_: Operand, **attrs: int
) -> Iterator[Fault]:
    yield from wrong_offsets("cu_seq_lens_q", offsets_q, len(q), max_seq_len_q=attrs["max_seq_len_q"])
    yield from wrong_offsets("cu_seq_lens_k", offsets_k, len(k), max_seq_len_k=attrs["max_seq_len_k"])


def _fused_faults(qkv: jax.Array, offsets: jax.Array, *_: Operand, **attrs: int) -> Iterator[Fault]:
    return wrong_offsets("cu_seq_lens", offsets, len(qkv), max_seq_len=attrs["max_seq_len"])


_SPLIT = Attention(
    Form(
        "varlen_attention",
        projections={"q": "Tq H D", "k": "Tk G D", "v": "Tk G D"},
        layout=["cu_seq_lens_q: Index[B+1]", "cu_seq_lens_k: Index[B+1]"],
        query_axes="Tq",
        twin=attend_packed,
        schedule=lambda q, k, v, *offsets, **how: packed_schedule(*offsets, queries=len(q), keys=len(k), **how),
        independent=["H G"],
    ),
    _split_faults,
)

_FUSED = Attention(
    Form(
        "varlen_attention_qkv",
        projections={"qkv": "T H+2*G D"},
        layout=["cu_seq_lens: Index[B+1]"],
        query_axes="T",
        twin=attend_fused,
        schedule=lambda qkv, offsets, **how: packed_schedule(offsets, offsets, queries=len(qkv), keys=len(qkv), **how),
    ),
    _fused_faults,
)


def _length_limit(op_name: str, name: str, value: int) -> int:
    value = as_static(op_name, name, value)
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{op_name}: {name} must be an integer from 0 on, got {value!r}")
    return value


# For the overloads, which tell a type checker what `return_lse` does to the result.
class _Keywords(TypedDict, total=False):
    scale: float | None
    causal: bool
    local_window_size: WindowSize
    softcap: float | None
    alibi_slopes: jax.Array | None
    relative_bias: jax.Array | None
    sinks: jax.Array | None
    dropout_rate: float
    dropout_key: jax.Array | None
    implementation: Implementation


class _SplitKeywords(_Keywords, total=False):
    max_seq_len_q: Required[int]
    max_seq_len_k: int | None


class _FusedKeywords(_Keywords, total=False):
    max_seq_len: Required[int]
    num_kv_heads: int | None


@overload
def varlen_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cu_seq_lens_q: jax.Array,
    cu_seq_lens_k: jax.Array | None = None,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_SplitKeywords],
) -> jax.Array: ...
@overload
def varlen_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cu_seq_lens_q: jax.Array,
    cu_seq_lens_k: jax.Array | None = None,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_SplitKeywords],
) -> WithLse: ...
def varlen_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cu_seq_lens_q: jax.Array,
    cu_seq_lens_k: jax.Array | None = None,
    *,
    max_seq_len_q: int,
    max_seq_len_k: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    local_window_size: WindowSize = None,
    softcap: float | None = None,
    alibi_slopes: jax.Array | None = None,
    relative_bias: jax.Array | None = None,
    sinks: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> jax.Array | WithLse:
    """Attention inside each sequence of a packed batch, in memory linear in the tokens.

    Query `i` of a sequence with `Lq` queries and `Lk` keys stands at `p = i + Lk - Lq`. Query head `h` reads key
    head `h // (H // G)`. Over the keys `j` that the query sees:

        s[j] = softcap * tanh(scale * dot(q[i], k[j]) / softcap)
               - alibi_slopes[h] * abs(j - p) + relative_bias[h, clip(j - p, -R, R) + R]
        lse  = log(sum(exp(s)) + exp(sinks[h]))
        out  = sum(exp(s[j] - lse) * v[j])

    The kernels do not read the maximum lengths, but the twin pads to them, and it also gives forward-mode and second
    derivatives. Under `jit`, what the twin computes for a longer sequence is NaN.

    In FlashAttention: `flash_attn_varlen_func`.

    Args:
        q: `[Tq, H, D]`.
        k: `[Tk, G, D]`, where `G` divides `H`.
        v: `[Tk, G, D]`.
        cu_seq_lens_q: `[B + 1]`, the offsets of the sequences among the queries.
        cu_seq_lens_k: The same among the keys. By default, `cu_seq_lens_q`.
        max_seq_len_q: No sequence has more queries than this.
        max_seq_len_k: The same for the keys. By default, `max_seq_len_q`.
        scale: By default, `1 / sqrt(D)`.
        causal: Keeps the keys `j <= p`.
        local_window_size: `(left, right)`, or one number for both. Keeps the keys `p - left <= j <= p + right`, and
            the work follows the window.
        softcap: A positive number. Without it, scores are not capped.
        alibi_slopes: `[H]`. This and the next two get gradients, and may be float32 beside 16-bit operands.
        relative_bias: `[H, 2R + 1]`. An entry of `-inf` hides the keys at that distance.
        sinks: `[H]`, one more logit in each softmax, which has no value.
        dropout_rate: The share of the probabilities to drop. It does not change `lse`.
        dropout_key: A key of `jax.random`, which decides the mask.
        return_lse: Also returns `lse`. Gradients flow through it, so results over parts of the keys can be merged.

    Returns:
        `out[Tq, H, D]`, with zeros in spare rows and for a query that sees no key. With `return_lse`, the pair of it
        and float32 `lse[Tq, H]`, which is `-inf` in spare rows and where the sum is 0.
    """
    name = "varlen_attention"
    variant = Variant.from_keywords(
        name,
        q,
        scale=scale,
        causal=causal,
        local_window_size=local_window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        relative_bias=relative_bias,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        seed_shape=np.shape(q)[1:2],
    )
    if cu_seq_lens_k is None:
        cu_seq_lens_k = cu_seq_lens_q
    if max_seq_len_k is None:
        max_seq_len_k = max_seq_len_q
    return _SPLIT(
        q,
        k,
        v,
        cu_seq_lens_q,
        cu_seq_lens_k,
        variant=variant,
        max_seq_len_q=_length_limit(name, "max_seq_len_q", max_seq_len_q),
        max_seq_len_k=_length_limit(name, "max_seq_len_k", max_seq_len_k),
        return_lse=return_lse,
        implementation=implementation,
    )


@overload
def varlen_attention_qkv(
    qkv: jax.Array, cu_seq_lens: jax.Array, *, return_lse: Literal[False] = False, **keywords: Unpack[_FusedKeywords]
) -> jax.Array: ...
@overload
def varlen_attention_qkv(
    qkv: jax.Array, cu_seq_lens: jax.Array, *, return_lse: Literal[True], **keywords: Unpack[_FusedKeywords]
) -> WithLse: ...
def varlen_attention_qkv(
    qkv: jax.Array,
    cu_seq_lens: jax.Array,
    *,
    max_seq_len: int,
    num_kv_heads: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    local_window_size: WindowSize = None,
    softcap: float | None = None,
    alibi_slopes: jax.Array | None = None,
    relative_bias: jax.Array | None = None,
    sinks: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> jax.Array | WithLse:
    """`varlen_attention` for self-attention, reading a fused projection in place.

    In FlashAttention: `flash_attn_varlen_qkvpacked_func`.

    Args:
        qkv: `[T, H + 2G, D]`: the query heads, then the key heads, then the value heads.
        cu_seq_lens: `[B + 1]`, the offsets of the sequences.
        max_seq_len: No sequence is longer than this.
        num_kv_heads: `G`. By default, `H`.
        scale, causal, local_window_size, softcap, alibi_slopes, relative_bias, sinks: As in `varlen_attention`.
        dropout_rate, dropout_key, return_lse: Likewise.

    Returns:
        `out[T, H, D]`. With `return_lse`, the pair of it and float32 `lse[T, H]`.
    """
    name, shape = "varlen_attention_qkv", np.shape(qkv)
    fused_heads = shape[1] if len(shape) == 3 else 0
    kv_heads = fused_heads // 3 if num_kv_heads is None else _length_limit(name, "num_kv_heads", num_kv_heads)
    heads = fused_heads - 2 * kv_heads
    if heads <= 0 or (num_kv_heads is None and heads != kv_heads):
        wanted = "[T, 3H, D]" if num_kv_heads is None else f"[T, H + 2G, D] with G = num_kv_heads = {kv_heads}"
        raise ValueError(f"{name}: qkv must have shape {wanted}, got {shape}")
    variant = Variant.from_keywords(
        name,
        qkv,
        scale=scale,
        causal=causal,
        local_window_size=local_window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        relative_bias=relative_bias,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        seed_shape=(heads,),
    )
    return _FUSED(
        qkv,
        cu_seq_lens,
        variant=variant,
        H=heads,
        G=kv_heads,
        max_seq_len=_length_limit(name, "max_seq_len", max_seq_len),
        return_lse=return_lse,
        implementation=implementation,
    )


def varlen_attention_qkv_to_float8(
    qkv: jax.Array,
    cu_seq_lens: jax.Array,
    *,
    max_seq_len: int,
    num_kv_heads: int,
    implementation: Implementation = None,
    **keywords: Any,
) -> jax.Array:
    """The result of `varlen_attention_qkv`, rounded to float8, whose range the values must fit."""
    variant = Variant.from_keywords("varlen_attention_qkv", qkv, **keywords)
    sizes = {"H": qkv.shape[1] - 2 * num_kv_heads, "G": num_kv_heads, "max_seq_len": max_seq_len}
    return _FUSED.to_float8(qkv, cu_seq_lens, variant=variant, implementation=implementation, **sizes)


ref_varlen_attention = twin(varlen_attention)
ref_varlen_attention_qkv = twin(varlen_attention_qkv)
