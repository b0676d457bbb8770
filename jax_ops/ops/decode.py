"""Attention of one new token over a key/value cache."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.values import lengths_outside
from jax_ops.ops.attention.variant import check_head_groups, masked_softmax, softmax_scale
from jax_ops.ops.cache import append_rows
from jax_ops.ops.linear_reference import matmul_precision

_SHORTEST_SPLIT = 256  # kShortestSplit in ffi/decode/attention.cu
_MOST_SPLITS = 64
_MOST_BLOCKS = 8192  # beyond this, more splits only add blocks with nothing to do
_LARGEST_CUDA_HEAD = 512  # its sums must fit in shared memory


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, slopes: Any, *, scale: float) -> jax.Array:
    (batch, heads, size), (capacity, kv_heads) = q.shape, k.shape[1:3]
    group = heads // max(1, kv_heads)
    distance = jnp.minimum(lengths, capacity)[:, None] - 1 - jnp.arange(capacity)
    k, v = (jnp.where(distance[..., None, None] >= 0, cache, 0) for cache in (k, v))
    distance = distance[:, None, None]  # broadcasts to the scores, [B, G, group, S]
    exact: dict[str, Any] = {"precision": matmul_precision(), "preferred_element_type": jnp.float32}

    scores = scale * jnp.einsum("bgrd,bsgd->bgrs", q.reshape(batch, kv_heads, group, size), k, **exact)
    if slopes is not None:
        scores -= slopes.astype(jnp.float32).reshape(kv_heads, group, 1) * distance.astype(jnp.float32)
    weights = masked_softmax(scores, distance >= 0).astype(v.dtype)
    return jnp.einsum("bgrs,bsgd->bgrd", weights, v, **exact).astype(q.dtype).reshape(q.shape)


def _faults(q: Any, k: Any, v: Any, lengths: Any, *_: Any, **attrs: Any) -> Iterator[Fault]:
    yield lengths_outside("lengths", lengths, "the cache's capacity", k.shape[1])


def split_records_bytes(problem: Problem, platform: str) -> int:
    """A float32 record for each head and split. The kernel makes as many splits as there is room for."""
    pairs = max(1, problem["B"] * problem["G"])
    splits = min(-(-problem["S"] // _SHORTEST_SPLIT), _MOST_SPLITS, _MOST_BLOCKS // pairs)
    return 4 * problem["B"] * problem["H"] * splits * (problem["D"] + 2) if platform == "cuda" and splits > 1 else 0


def head_size_obstacle(problem: Problem, platform: str) -> str | None:
    too_large = platform == "cuda" and problem["D"] > _LARGEST_CUDA_HEAD
    return f"head size {problem['D']} is over {_LARGEST_CUDA_HEAD}" if too_large else None


_DECODE_ATTENTION = Op(
    "decode_attention",
    "q: Float[B H D], k_cache: Float[B S G D], v_cache: Float[B S G D], lengths: Index[B], alibi_slopes: Weight[H]?"
    " -> Float[B H D]",
    _attend,
    independent=["B", "H G"],
    check=lambda problem: check_head_groups("decode_attention", problem["H"], problem["G"]),
    faults=_faults,
    workspace=split_records_bytes,
    unsupported=head_size_obstacle,
)


def decode_attention(
    q: jax.Array,
    k_cache: jax.Array,
    v_cache: jax.Array,
    lengths: jax.Array,
    *,
    scale: float | None = None,
    alibi_slopes: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Attention of one query `q[B, H, D]`, at position `lengths[b] - 1`, over the caches `[B, S, G, D]`.

    Only the first `lengths[b]` rows are read, so a row of length 0 costs nothing, and gives zeros. `scale`, head
    groups and ALiBi are as in `varlen_attention`.

    In FlashAttention: `flash_attn_with_kvcache`.
    """
    scale = softmax_scale("decode_attention", scale, q)
    return _DECODE_ATTENTION(q, k_cache, v_cache, lengths, alibi_slopes, scale=scale, implementation=implementation)


def rotate(qkv: jax.Array, rotation: jax.Array | None, kv_heads: int) -> jax.Array:
    """RoPE on the queries and keys of `qkv[T, H + 2G, D]`, by the cosines and sines in `rotation[T, 2, D / 2]`."""
    if rotation is None:
        return qkv
    (low, high), (cos, sin) = jnp.split(qkv.astype(jnp.float32), 2, axis=-1), jnp.split(rotation, 2, axis=1)
    turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(qkv.dtype)
    return jnp.where(jnp.arange(qkv.shape[1])[:, None] < qkv.shape[1] - kv_heads, turned, qkv)


def _append_and_attend(
    qkv: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, slopes: Any, rotation: Any, *, H: int, scale: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    kv_heads = k.shape[2]
    q, *new = jnp.split(rotate(qkv, rotation, kv_heads), [H, H + kv_heads], axis=1)
    k, v = (append_rows(cache, row[:, None], lengths - 1) for cache, row in zip((k, v), new, strict=True))
    return _attend(q, k, v, lengths, slopes, scale=scale), k, v


_STEP_ATTENTION = Op(
    "step_attention",
    "qkv: Float[B H+2*G D], k_cache: Float[B S G D], v_cache: Float[B S G D], lengths: Index[B],"
    " alibi_slopes: Weight[H]?, rotation: F32[B 2 D/2]?"
    " -> Float[B H D], keys: Float[B S G D], values: Float[B S G D]",
    _append_and_attend,
    independent=["B"],
    aliases={"k_cache": 1, "v_cache": 2},
    check=lambda problem: check_head_groups("step_attention", problem["H"], problem["G"]),
    faults=_faults,
    workspace=split_records_bytes,
    unsupported=head_size_obstacle,
)


def step_attention(
    qkv: jax.Array,
    k_cache: jax.Array,
    v_cache: jax.Array,
    lengths: jax.Array,
    *,
    scale: float | None = None,
    alibi_slopes: jax.Array | None = None,
    rotation: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`rotate`, `kv_append` to both caches and `decode_attention` in one launch: `(context, k_cache, v_cache)`.

    `lengths` counts the new token. A row of length 0 has finished: nothing is written or read for it.
    """
    return _STEP_ATTENTION(
        *(qkv, k_cache, v_cache, lengths, alibi_slopes, rotation),
        H=np.shape(qkv)[1] - 2 * np.shape(k_cache)[2],
        scale=softmax_scale("step_attention", scale, qkv),
        implementation=implementation,
    )


ref_decode_attention = twin(decode_attention)
