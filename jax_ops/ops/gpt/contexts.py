"""Shared contexts: equal prompts are found, computed once, and their results handed back to every row."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.values import ids_outside, lengths_outside
from jax_ops.ops.ragged.batch import take_rows


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, where an id outside the table gives NaN, or 0 among integers."""
    return take_rows(table, ids, True, jnp.nan if jnp.issubdtype(table.dtype, jnp.inexact) else 0)


def _first_equal_rows(rows: jax.Array) -> jax.Array:
    """Each round compares the open rows with the first open row of the same hash. One round is the rule."""
    count, width = rows.shape
    salted = (rows.astype(jnp.uint32) + jnp.arange(width, dtype=jnp.uint32) * np.uint32(0xC2B2AE3D)) * np.uint32(
        0x9E3779B1
    )
    hashes = ((salted ^ salted >> 15) * np.uint32(0x85EBCA77)).sum(1, dtype=jnp.uint32)
    bucket = jnp.searchsorted(jnp.sort(hashes), hashes, method="scan_unrolled")
    index = jnp.arange(count, dtype=jnp.int32)

    def settle(first: jax.Array) -> jax.Array:
        leader = jnp.full_like(first, count).at[bucket].min(jnp.where(first < 0, index, count))[bucket]
        return jnp.where((first < 0) & (rows == jnp.take(rows, leader, 0, mode="clip")).all(1), leader, first)

    unsettled = jnp.full_like(hashes, -1, jnp.int32)
    return jax.lax.while_loop(lambda first: (first < 0).any(), settle, unsettled) if count else unsettled


def _find_dups(ids: jax.Array, lengths: jax.Array | None) -> tuple[jax.Array, ...]:
    batch, width = ids.shape
    if lengths is not None:
        lengths = lengths.clip(0, width)[:, None]
        ids = jnp.concatenate([jnp.where(jnp.arange(width) < lengths, ids, 0), lengths], axis=1)
    shared, index = _first_equal_rows(ids), jnp.arange(batch, dtype=jnp.int32)
    is_first = shared == index
    rank = jnp.cumsum(is_first, dtype=jnp.int32) - 1
    to_batch = jnp.zeros_like(shared).at[jnp.where(is_first, rank, batch)].set(index, mode="drop")
    return shared, rank[shared], to_batch, is_first.sum(dtype=jnp.int32)


_FIND_DUPS = Op(
    "find_context_dups",
    "input_ids: Index[B S], lengths: Index[B]? -> Index[B], Index[B], Index[B], Index[]",
    _find_dups,
    faults=lambda ids, lengths: [] if lengths is None else [lengths_outside("lengths", lengths, "S", ids.shape[1])],
    workspace=lambda problem, platform: 4 * 8 * problem["B"] if platform == "cuda" else 0,  # 8 hash slots a row
)


def find_context_dups(
    input_ids: jax.Array, lengths: jax.Array | None = None, *, implementation: Implementation = None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Finds the equal rows of `input_ids[B, S]`: exactly, never by hash alone.

    With `lengths[B]`, rows are equal when their lengths and their real tokens are. Returns four int32 arrays:

    - `shared_contexts[B]`: the first row that equals each row.
    - `batch_to_compact[B]`: each row's rank among the distinct rows, in order of appearance.
    - `compact_to_batch[B]`: the indices of the distinct rows, then zeros.
    - `compact_size`: how many distinct rows there are.

    In FasterTransformer: `invokeFindContextDups`.
    """
    return _FIND_DUPS(input_ids, lengths, implementation=implementation)


_COMPACT_INPUTS = Op(
    "compact_inputs",
    "decoder_input: Data[B S E], decoder_mask: Data2[B S S], input_lengths: Index[B], compact_idx: Index[C]"
    " -> Data[C S E], Data2[C S S], Index[C]",
    lambda hidden, mask, lengths, index: [look_up(x, index) for x in (hidden, mask, lengths)],
    independent=["C"],
    faults=lambda hidden, mask, lengths, index: [ids_outside("compact_idx", index, "decoder_input", len(hidden))],
)


def compact_inputs(
    decoder_input: jax.Array,
    decoder_mask: jax.Array,
    input_lengths: jax.Array,
    compact_idx: jax.Array,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows `compact_idx[C]` of `decoder_input[B, S, E]`, `decoder_mask[B, S, S]` and `input_lengths[B]`.

    Padding is copied unchanged.

    In FasterTransformer: `invokeCompactInputs`.
    """
    return _COMPACT_INPUTS(decoder_input, decoder_mask, input_lengths, compact_idx, implementation=implementation)


_UNCOMPACT_OUTPUTS = Op(
    "uncompact_outputs",
    "compact: Data[C ...], batch_to_compact: Index[B] -> Data[B ...]",
    look_up,
    independent=["B", "..."],
    faults=lambda compact, index: [ids_outside("batch_to_compact", index, "compact", len(compact))],
)


def uncompact_outputs(
    compact: jax.Array, batch_to_compact: jax.Array, *, implementation: Implementation = None
) -> jax.Array:
    """`[B, ...]`: the row `batch_to_compact[b]` of `compact[C, ...]` for each `b`.

    In FasterTransformer: `invokeUnCompactOutputs`.
    """
    return _UNCOMPACT_OUTPUTS(compact, batch_to_compact, implementation=implementation)


def _local_rows(index: jax.Array, local_batch_size: jax.Array, ite: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which rows belong to this iteration, and their compact rows. Dividing cannot overflow, as `ite * size` can."""
    iteration, row = jnp.divmod(index, jnp.maximum(local_batch_size, 1))
    return (iteration == ite) & (local_batch_size > 0), row


def _uncompact_caches(k_cache: Any, v_cache: Any, compact_k: Any, compact_v: Any, *selection: Any) -> list[jax.Array]:
    chosen, rows = _local_rows(*selection)
    count, heads, length, _ = compact_v.shape
    if compact_k.ndim == 4:
        compact_k = compact_k.reshape(count, heads, length, *k_cache.shape[2::2]).swapaxes(2, 3)

    def fill(cache: jax.Array, compact: jax.Array) -> jax.Array:
        kept = cache[..., :length, :]
        steps = jnp.where(chosen.reshape(len(cache), *[1] * (cache.ndim - 1)), look_up(compact, rows), kept)
        return jax.lax.dynamic_update_slice_in_dim(cache, steps, 0, cache.ndim - 2)

    return [fill(k_cache, compact_k), fill(v_cache, compact_v)]


def _check_caches(problem: Problem) -> None:
    count, heads, chunks, x, capacity, length, size = (problem[name] for name in ("C", "H", "K", "x", "S", "L", "D"))
    k_cache, _, compact_k = (slot.shape for slot in problem.operands[:3])
    if chunks * x != size:
        raise ValueError(f"uncompact_caches: k_cache must have shape [B, H, D/x, S, x] with D = {size}, got {k_cache}")
    plain, chunked = (count, heads, length, size), (count, heads, chunks, length, x)
    if compact_k not in (plain, chunked):
        raise ValueError(f"uncompact_caches: compact_k must have shape {plain} or {chunked}, got {compact_k}")
    if length > capacity:
        raise ValueError(f"uncompact_caches: compact_v must have at most the caches' {capacity} steps, got {length}")


def _cache_faults(*operands: jax.Array) -> Iterator[Fault]:
    compact_v, index, local_batch_size, ite = operands[3:]
    chosen, rows = _local_rows(index, local_batch_size, ite)
    yield Fault.where(local_batch_size < 0, local_batch_size, "local_batch_size must not be negative, got {}")
    message = f"batch_to_compact selects compact row {{}}, outside the {len(compact_v)} rows of compact_v"
    yield Fault.where(chosen & (rows >= len(compact_v)), rows, message)


_UNCOMPACT_CACHES = Op(
    "uncompact_caches",
    "k_cache: Data[B H K S x], v_cache: Data[B H S D], compact_k: Data[C H ...], compact_v: Data[C H L D],"
    " batch_to_compact: Index[B], local_batch_size: Index[], ite: Index[] -> Data[B H K S x], Data[B H S D]",
    _uncompact_caches,
    independent=["B", "H"],
    aliases={"k_cache": 0, "v_cache": 1},
    check=_check_caches,
    faults=_cache_faults,
)


def uncompact_caches(
    k_cache: jax.Array,
    v_cache: jax.Array,
    compact_k: jax.Array,
    compact_v: jax.Array,
    batch_to_compact: jax.Array,
    *,
    local_batch_size: int | jax.Array | None = None,
    ite: int | jax.Array = 0,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`(k_cache[B, H, D/x, S, x], v_cache[B, H, S, D])` with their first `L` steps filled, and all else kept.

    Row `b` is filled from row `batch_to_compact[b] - ite * local_batch_size` of `compact_k` and `compact_v`, both
    `[C, H, L, D]`, where that lies in `[0, local_batch_size)`. `local_batch_size` defaults to `C`. `compact_k` may
    also have the cache's layout, `[C, H, D/x, L, x]`. It costs only the steps written when the caches are donated
    or carried by a loop.

    In FasterTransformer: `invokeUnCompactCaches`.
    """
    if local_batch_size is None:
        local_batch_size = next(iter(np.shape(compact_v)), 0)
    operands = (k_cache, v_cache, compact_k, compact_v, batch_to_compact, local_batch_size, ite)
    return _UNCOMPACT_CACHES(*operands, implementation=implementation)


ref_find_context_dups = twin(find_context_dups)
ref_compact_inputs = twin(compact_inputs)
ref_uncompact_outputs = twin(uncompact_outputs)
ref_uncompact_caches = twin(uncompact_caches)
