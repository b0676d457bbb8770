"""Attention inside each sequence of a packed batch."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.arguments import as_real, as_static
from jax_ops._core.lowering import call_handler
from jax_ops._core.values import wrong_offsets
from jax_ops.ops.attention_backward import attention_backward, attention_qkv_backward
from jax_ops.ops.attention_reference import attend, attend_qkv, attend_qkv_with_lse, attend_with_lse


def check_head_groups(op_name: str, heads: int, kv_heads: int) -> None:
    if heads and (kv_heads <= 0 or heads % kv_heads):
        raise ValueError(
            f"{op_name}: the {heads} query heads must be a multiple of the key/value heads, got {kv_heads}"
        )


def softmax_scale(op_name: str, scale: float | None, q: Any) -> float:
    return 1 / math.sqrt(max((1, *np.shape(q)[-1:]))) if scale is None else as_real(op_name, "scale", scale)


def _faults(q: Any, k: Any, v: Any, offsets_q: Any, offsets_k: Any, *_: Any, **attrs: Any) -> Iterator[Fault]:
    yield from wrong_offsets("cu_seq_lens_q", offsets_q, len(q), max_seq_len_q=attrs["max_seq_len_q"])
    yield from wrong_offsets("cu_seq_lens_k", offsets_k, len(k), max_seq_len_k=attrs["max_seq_len_k"])


def _qkv_faults(qkv: Any, offsets: Any, *_: Any, max_seq_len: int, **attrs: Any) -> Iterator[Fault]:
    return wrong_offsets("cu_seq_lens", offsets, len(qkv), max_seq_len=max_seq_len)


def _check(problem: Problem) -> None:
    check_head_groups("varlen_attention", problem["H"], problem["G"])


def tile_schedule(platform: str, q: jax.Array, offsets_q: jax.Array, k: jax.Array, offsets_k: jax.Array) -> list[Any]:
    """The work list of the CUDA kernels (ffi/attention/schedule.h). All layers of a model share one."""
    if platform != "cuda":
        return [None]
    most_tiles = min(len(q), len(q) // 64 + len(offsets_q))
    tiles = jax.ShapeDtypeStruct((1 + most_tiles, 8), jnp.int32)
    return call_handler("attention_schedule", [tiles], [offsets_q, offsets_k], {"queries": len(q), "keys": len(k)})


_SPLIT_OPERANDS = (
    "q: Float[Tq H D], k: Float[Tk G D], v: Float[Tk G D], cu_seq_lens_q: Index[B+1], cu_seq_lens_k: Index[B+1],"
    " alibi_slopes: Weight[H]?, dropout_seeds: U32[H]?"
)
_FUSED_OPERANDS = "qkv: Float[T H+2*G D], cu_seq_lens: Index[B+1], alibi_slopes: Weight[H]?, dropout_seeds: U32[H]?"

_split_op = functools.partial(
    Op,
    independent=["H G"],
    prepare=lambda platform, q, k, v, offsets_q, offsets_k, *_: tile_schedule(platform, q, offsets_q, k, offsets_k),
)
_fused_op = functools.partial(
    Op, prepare=lambda platform, qkv, offsets, *_: tile_schedule(platform, *(qkv, offsets) * 2)
)

_ATTENTION = _split_op("varlen_attention", f"{_SPLIT_OPERANDS} -> Float[Tq H D]", attend, check=_check, faults=_faults)
_ATTENTION_QKV = _fused_op("varlen_attention_qkv", f"{_FUSED_OPERANDS} -> Float[T H D]", attend_qkv, faults=_qkv_faults)
_WITH_LSE = _split_op("varlen_attention_with_lse", f"{_SPLIT_OPERANDS} -> Float[Tq H D], F32[H Tq]", attend_with_lse)
_QKV_WITH_LSE = _fused_op(
    "varlen_attention_qkv_with_lse", f"{_FUSED_OPERANDS} -> Float[T H D], F32[H T]", attend_qkv_with_lse
)


def _saving_results(op: Op, *operands: Any, **attrs: Any) -> Any:
    out, log_sum_exp = op(*operands, **attrs)
    return out, (out, log_sum_exp)


_ATTENTION.define_vjp(attention_backward, functools.partial(_saving_results, _WITH_LSE))
_ATTENTION_QKV.define_vjp(attention_qkv_backward, functools.partial(_saving_results, _QKV_WITH_LSE))


def _length_limit(op_name: str, name: str, value: Any) -> int:
    value = as_static(op_name, name, value)
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{op_name}: {name} must be an integer from 0 on, got {value!r}")
    return value


def _dropout(op_name: str, rate: float, key: jax.Array | None, heads: int) -> tuple[jax.Array | None, float]:
    """A seed for each head, so that the mask does not depend on how the heads are sharded or folded."""
    rate = as_real(op_name, "dropout_rate", rate)
    if not 0 <= rate < 1:
        raise ValueError(f"{op_name}: dropout_rate must lie in [0, 1), got {rate}")
    if not rate:
        return None, rate
    if key is None:
        raise ValueError(f"{op_name}: dropout_rate = {rate} needs a dropout_key, got None")
    return jax.random.bits(key, (heads,), jnp.uint32), rate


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
    alibi_slopes: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Attention of `q[Tq, H, D]` over `k, v[Tk, G, D]` inside each sequence, in memory linear in the tokens.

    The `_k` arguments default to the `_q` ones, and `scale` to `1 / sqrt(D)`. Query head `h` reads key head
    `h // (H // G)`. Query `i` of a sequence with `Lq` queries and `Lk` keys stands at `p = i + Lk - Lq`: `causal`
    keeps keys `j <= p`, and ALiBi adds `-alibi_slopes[h] * abs(p - j)` after scaling. A query with no key to see
    gives zeros, as do spare rows. Dropout acts on the probabilities, with a mask that `dropout_key` decides.

    The kernels do not read the maximum lengths, but the twin pads to them, and it also gives forward-mode and second
    derivatives. Under `jit`, what the twin computes for a longer sequence is NaN.

    In FlashAttention: `flash_attn_varlen_func`.
    """
    name = "varlen_attention"
    seeds, dropout_rate = _dropout(name, dropout_rate, dropout_key, (*np.shape(q), 0, 0)[1])
    return _ATTENTION(
        *(q, k, v, cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k, alibi_slopes, seeds),
        max_seq_len_q=_length_limit(name, "max_seq_len_q", max_seq_len_q),
        max_seq_len_k=_length_limit(name, "max_seq_len_k", max_seq_len_q if max_seq_len_k is None else max_seq_len_k),
        scale=softmax_scale(name, scale, q),
        causal=bool(as_static(name, "causal", causal)),
        dropout_rate=dropout_rate,
        implementation=implementation,
    )


def varlen_attention_qkv(
    qkv: jax.Array,
    cu_seq_lens: jax.Array,
    *,
    max_seq_len: int,
    num_kv_heads: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    alibi_slopes: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`varlen_attention` for self-attention, reading a fused projection `qkv[T, H + 2G, D]` in place.

    The query heads come first, then the `G = num_kv_heads` key heads, then the value heads. `G` defaults to `H`.

    In FlashAttention: `flash_attn_varlen_qkvpacked_func`.
    """
    name, shape = "varlen_attention_qkv", np.shape(qkv)
    fused_heads = shape[1] if len(shape) == 3 else 0
    kv_heads = fused_heads // 3 if num_kv_heads is None else _length_limit(name, "num_kv_heads", num_kv_heads)
    heads = fused_heads - 2 * kv_heads
    if heads <= 0 or (num_kv_heads is None and heads != kv_heads):
        wanted = "[T, 3H, D]" if num_kv_heads is None else f"[T, H + 2G, D] with G = num_kv_heads = {kv_heads}"
        raise ValueError(f"{name}: qkv must have shape {wanted}, got {shape}")
    check_head_groups(name, heads, kv_heads)
    seeds, dropout_rate = _dropout(name, dropout_rate, dropout_key, heads)
    return _ATTENTION_QKV(
        *(qkv, cu_seq_lens, alibi_slopes, seeds),
        H=heads,
        G=kv_heads,
        max_seq_len=_length_limit(name, "max_seq_len", max_seq_len),
        scale=softmax_scale(name, scale, qkv),
        causal=bool(as_static(name, "causal", causal)),
        dropout_rate=dropout_rate,
        implementation=implementation,
    )


ref_varlen_attention = twin(varlen_attention)
ref_varlen_attention_qkv = twin(varlen_attention_qkv)
