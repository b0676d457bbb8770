"""Attention of one new token over a key/value cache."""

import functools
from collections.abc import Iterator
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Chainable, Fault, Implementation, Op, Problem, twin
from jax_ops._core.values import lengths_outside
from jax_ops.ops.attention.cache import append_to_pages, gather_pages, pages_outside
from jax_ops.ops.attention.form import VariantAttrs
from jax_ops.ops.attention.heads import prepared_heads
from jax_ops.ops.attention.reference import contract
from jax_ops.ops.attention.variant import (
    TABLE_TERMS,
    Tables,
    Variant,
    WindowSize,
    check_head_groups,
)

_SHORTEST_SPLIT = 256  # kShortestSplit in ffi/attention/decode.cu
_MANY_PAIRS, _SHORTEST_SPLIT_OF_MANY = 1024, 1024  # so many fill the GPU, and splits only even out the long rows
_MOST_SPLITS = 64
_MOST_BLOCKS = 8192  # beyond this, more splits only add blocks with nothing to do
_LARGEST_CUDA_HEAD = 512  # its sums must fit in shared memory


def _attend_row(variant: Variant, q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    (heads, size), (capacity, kv_heads, _) = q.shape, k.shape
    group = heads // max(1, kv_heads)
    ahead = jnp.arange(capacity)[None] - (jnp.minimum(length, capacity) - 1)
    seen = (ahead <= 0) & variant.window.contains(ahead)
    k, v = (jnp.where(seen[0, :, None, None], cache, 0) for cache in (k, v))  # the other rows may hold NaN

    products = contract("grd,sgd->grs", q.reshape(kv_heads, group, size), k).reshape(heads, 1, capacity)
    probabilities, _ = variant.softmax(variant.scores(products, ahead), ahead, seen)
    weights = probabilities.astype(v.dtype).reshape(kv_heads, group, capacity)
    return contract("grs,sgd->grd", weights, v).astype(q.dtype).reshape(q.shape)


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array,
    *tables: jax.Array | None,
    **attrs: Unpack[VariantAttrs],
) -> jax.Array:
    variant = Variant(Tables(*tables), None, **attrs)
    return jax.vmap(functools.partial(_attend_row, variant))(q, k, v, lengths)


def _faults(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, *_: object, **attrs: object
) -> Iterator[Fault]:
    yield lengths_outside("lengths", lengths, "the cache's capacity", k.shape[1])


def _split_records_bytes(problem: Problem, platform: str, capacity: int) -> int:
    """A float32 record for each head and split. The kernel makes as many splits as there is room for."""
    pairs = max(1, problem["B"] * problem["G"])
    keys = min(capacity, problem["left"] + 1)
    shortest = _SHORTEST_SPLIT if pairs < _MANY_PAIRS else _SHORTEST_SPLIT_OF_MANY
    splits = min(-(-keys // shortest), _MOST_SPLITS, _MOST_BLOCKS // pairs)
    return 4 * problem["B"] * problem["H"] * splits * (problem["D"] + 2) if platform == "cuda" and splits > 1 else 0


def _head_size_obstacle(problem: Problem, platform: str) -> str | None:
    too_large = platform == "cuda" and problem["D"] > _LARGEST_CUDA_HEAD
    return f"head size {problem['D']} is over {_LARGEST_CUDA_HEAD}" if too_large else None


_DECODE_ATTENTION = Op(
    "decode_attention",
    f"q: Float[B H D], k_cache: Float[B S G D], v_cache: Float[B S G D], lengths: Index[B], {TABLE_TERMS}"
    " -> Float[B H D]",
    _attend,
    independent=["B", "H G"],
    check=lambda problem: check_head_groups("decode_attention", problem["H"], problem["G"]),
    faults=_faults,
    workspace=lambda problem, platform: _split_records_bytes(problem, platform, problem["S"]),
    unsupported=_head_size_obstacle,
)


def decode_attention(
    q: jax.Array,
    k_cache: jax.Array,
    v_cache: jax.Array,
    lengths: jax.Array,
    *,
    scale: float | None = None,
    local_window_size: WindowSize = None,
    softcap: float | None = None,
    alibi_slopes: jax.Array | None = None,
    relative_bias: jax.Array | None = None,
    sinks: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Attention of one query for each row of a batch, over that row's cache.

    The query stands at `p = lengths[b] - 1`. The formula and the head groups are those of `varlen_attention`. Only the
    keys that the query sees are read, so the rest of a cache may hold anything, and a row of length 0 costs nothing.

    In FlashAttention: `flash_attn_with_kvcache`.

    Args:
        q: `[B, H, D]`.
        k_cache, v_cache: `[B, S, G, D]`.
        lengths: `[B]`, the tokens in each row's cache, the query's own included.
        local_window_size: `(left, right)`, or one number for both. Keeps the keys `p - left <= j <= p`.
        scale, softcap, alibi_slopes, relative_bias, sinks: As in `varlen_attention`.

    Returns:
        `[B, H, D]`, with zeros for a row that sees no key.
    """
    variant = Variant.from_keywords(
        "decode_attention",
        q,
        scale=scale,
        local_window_size=local_window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        relative_bias=relative_bias,
        sinks=sinks,
    )
    operands = q, k_cache, v_cache, lengths, *variant.tables
    return _DECODE_ATTENTION(*operands, implementation=implementation, **variant.attrs)


def _attend_to_pages(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
    *tables: jax.Array | None,
    **attrs: Unpack[VariantAttrs],
) -> jax.Array:
    return _attend(q, gather_pages(k_pages, page_table), gather_pages(v_pages, page_table), lengths, *tables, **attrs)


def _paged_faults(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
    *_: object,
    left: int,
    **attrs: object,
) -> Iterator[Fault]:
    yield lengths_outside("lengths", lengths, "the table's capacity", page_table.shape[1] * k_pages.shape[1])
    yield pages_outside(k_pages, page_table, lengths - 1 - left, lengths - 1)


def _paged_workspace(problem: Problem, platform: str) -> int:
    return _split_records_bytes(problem, platform, problem["M"] * problem["P"])


_PAGED_TERMS = "k_pages: Float[N P G D], v_pages: Float[N P G D], page_table: Index[B M], lengths: Index[B]"

_PAGED_ATTENTION = Op(
    "paged_attention",
    f"q: Float[B H D], {_PAGED_TERMS}, {TABLE_TERMS} -> Float[B H D]",
    _attend_to_pages,
    independent=["B", "H G"],
    check=lambda problem: check_head_groups("paged_attention", problem["H"], problem["G"]),
    faults=_paged_faults,
    workspace=_paged_workspace,
    unsupported=_head_size_obstacle,
)


def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
    *,
    scale: float | None = None,
    local_window_size: WindowSize = None,
    softcap: float | None = None,
    alibi_slopes: jax.Array | None = None,
    relative_bias: jax.Array | None = None,
    sinks: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`decode_attention` over a pool of pages: token `t` of row `b` lies at `[page_table[b, t // P], t % P]`.

    Rows may share pages. Only the keys that a query sees are read, so the rest of the pool may hold anything, and so
    may table entries past a row's length or before its window. Under `jit`, a wrong entry reads the nearest page.

    In FlashAttention: `flash_attn_with_kvcache` with a `block_table`.

    Args:
        q: `[B, H, D]`.
        k_pages, v_pages: `[N, P, G, D]`, `N` pages of `P` tokens, for any `P`.
        page_table: Integers `[B, M]`, the pages of each row in order.
        lengths: `[B]`, from 0 to `M * P`: the tokens in each row, the query's own included.
        scale, local_window_size, softcap, alibi_slopes, relative_bias, sinks: As in `decode_attention`.

    Returns:
        `[B, H, D]`, with zeros for a row that sees no key.
    """
    variant = Variant.from_keywords(
        "paged_attention",
        q,
        scale=scale,
        local_window_size=local_window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        relative_bias=relative_bias,
        sinks=sinks,
    )
    operands = q, k_pages, v_pages, page_table, lengths, *variant.tables
    return _PAGED_ATTENTION(*operands, implementation=implementation, **variant.attrs)


def _append_and_attend(
    qkv: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
    slopes: jax.Array | None,
    rotation: jax.Array | None,
    *,
    H: int,
    **attrs: Unpack[VariantAttrs],
) -> tuple[jax.Array, jax.Array, jax.Array]:
    kv_heads = k_pages.shape[2]
    turned = prepared_heads(qkv, None, None, rotation, queries=H, keys=kv_heads, epsilon=0.0)
    q, k, v = jnp.split(turned, [H, H + kv_heads], axis=1)
    k_pages = append_to_pages(k_pages, k, page_table, lengths - 1)
    v_pages = append_to_pages(v_pages, v, page_table, lengths - 1)
    return _attend_to_pages(q, k_pages, v_pages, page_table, lengths, slopes, **attrs), k_pages, v_pages


# No axis is independent: all rows write into one pool, and `qkv` joins three kinds of heads.
_STEP_ATTENTION = Op(
    "step_attention",
    f"qkv: Float[B H+2*G D], {_PAGED_TERMS}, alibi_slopes: Weight[H]?, rotation: F32[B 2 D/2]?"
    " -> Float[B H D], keys: Float[N P G D], values: Float[N P G D]",
    _append_and_attend,
    aliases={"k_pages": 1, "v_pages": 2},
    check=lambda problem: check_head_groups("step_attention", problem["H"], problem["G"]),
    faults=_paged_faults,
    workspace=_paged_workspace,
    unsupported=_head_size_obstacle,
    chainable=Chainable(awaited=["qkv"]),
)


def step_attention(
    qkv: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
    *,
    scale: float | None = None,
    local_window_size: WindowSize = None,
    softcap: float | None = None,
    alibi_slopes: jax.Array | None = None,
    rotation: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """RoPE, `paged_append` to both pools and `paged_attention`, in one launch.

    The keywords but `rotation` are those of `paged_attention`. No other row may read or write a new token's place.

    Args:
        qkv: `[B, H + 2G, D]`, the new token's queries, keys and values.
        k_pages, v_pages: `[N, P, G, D]`.
        page_table: `[B, M]`.
        lengths: `[B]`, the new token included. Nothing is written or read for a row of length 0.
        rotation: `[B, 2, D / 2]`, the cosines and sines that turn the queries and the new key.

    Returns:
        The context `[B, H, D]`, and both pools, each in its operand's buffer.
    """
    variant = Variant.from_keywords(
        "step_attention", qkv, scale=scale, local_window_size=local_window_size, softcap=softcap
    )
    heads = np.shape(qkv)[1] - 2 * np.shape(k_pages)[2]
    operands = qkv, k_pages, v_pages, page_table, lengths, alibi_slopes, rotation
    return _STEP_ATTENTION(*operands, H=heads, implementation=implementation, **variant.attrs)


ref_decode_attention = twin(decode_attention)
ref_paged_attention = twin(paged_attention)
