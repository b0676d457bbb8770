"""Shared contexts: equal prompts are found, computed once, and their results handed back to every row."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, Problem, twin
from jax_ops._core.arguments import axis_size
from jax_ops._core.values import ids_outside, lengths_outside
from jax_ops.ops.ragged.batch import look_up


def _hash_rows(rows: jax.Array) -> jax.Array:
    salted = rows.astype(jnp.uint32) + jnp.arange(rows.shape[1], dtype=jnp.uint32) * np.uint32(0xC2B2AE3D)
    mixed = salted * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
    return mixed.sum(1, dtype=jnp.uint32)


def _first_equal_rows(rows: jax.Array) -> jax.Array:
    """Each round compares the open rows with the first open row of the same hash. One round is the rule."""
    count, hashes = len(rows), _hash_rows(rows)
    bucket = jnp.searchsorted(jnp.sort(hashes), hashes, method="scan_unrolled")
    index = jnp.arange(count, dtype=jnp.int32)

    def settle(first: jax.Array) -> jax.Array:
        is_open = first < 0
        first_open = jnp.full_like(first, count).at[bucket].min(jnp.where(is_open, index, count))
        leader = first_open[bucket]
        equals_leader = (rows == jnp.take(rows, leader, 0, mode="clip")).all(1)
        return jnp.where(is_open & equals_leader, leader, first)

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
    """Finds the equal rows of a batch: exactly, never by hash alone.

    In FasterTransformer: `invokeFindContextDups`.

    Args:
        input_ids: Integers `[B, S]`.
        lengths: `[B]`. With them, rows are equal when their lengths and their real tokens are.

    Returns:
        Four int32 arrays:

        - `shared_contexts[B]`: the first row that equals each row.
        - `batch_to_compact[B]`: each row's rank among the distinct rows, in order of appearance.
        - `compact_to_batch[B]`: the indices of the distinct rows, then zeros.
        - `compact_size`: how many distinct rows there are.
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
    """`x[compact_idx]` for each of a decoder's three inputs. Padding is copied unchanged.

    In FasterTransformer: `invokeCompactInputs`.

    Args:
        decoder_input: `[B, S, E]`.
        decoder_mask: `[B, S, S]`, of any type.
        input_lengths: Integers `[B]`.
        compact_idx: `[C]`, the rows to keep, such as the start of `find_context_dups`' `compact_to_batch`.

    Returns:
        `(input[C, S, E], mask[C, S, S], lengths[C])`.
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
    """`out[b] = compact[batch_to_compact[b]]`.

    In FasterTransformer: `invokeUnCompactOutputs`.

    Args:
        compact: `[C, ...]`, a result for each distinct row.
        batch_to_compact: Integers `[B]`, as `find_context_dups` gives them.

    Returns:
        `[B, ...]`.
    """
    return _UNCOMPACT_OUTPUTS(compact, batch_to_compact, implementation=implementation)


def _local_rows(index: jax.Array, local_batch_size: jax.Array, ite: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which rows belong to this iteration, and their compact rows. Dividing cannot overflow, as `ite * size` can."""
    iteration, row = jnp.divmod(index, jnp.maximum(local_batch_size, 1))
    return (iteration == ite) & (local_batch_size > 0), row


def _uncompact_caches(
    k_cache: jax.Array,
    v_cache: jax.Array,
    compact_k: jax.Array,
    compact_v: jax.Array,
    index: jax.Array,
    local_batch_size: jax.Array,
    ite: jax.Array,
) -> list[jax.Array]:
    chosen, rows = _local_rows(index, local_batch_size, ite)
    count, heads, length, _ = compact_v.shape
    if compact_k.ndim == 4:
        _, _, chunks, _, chunk_size = k_cache.shape
        compact_k = compact_k.reshape(count, heads, length, chunks, chunk_size).swapaxes(2, 3)

    def fill(cache: jax.Array, compact: jax.Array) -> jax.Array:
        kept = cache[..., :length, :]
        is_chosen = chosen.reshape(len(cache), *[1] * (cache.ndim - 1))
        steps = jnp.where(is_chosen, look_up(compact, rows), kept)
        return jax.lax.dynamic_update_slice_in_dim(cache, steps, 0, cache.ndim - 2)

    return [fill(k_cache, compact_k), fill(v_cache, compact_v)]


def _check_caches(problem: Problem) -> None:
    k_cache, _, compact_k, compact_v, *_ = (slot.shape for slot in problem.operands)
    _, _, chunks, capacity, chunk_size = k_cache
    count, heads, length, size = compact_v
    if chunks * chunk_size != size:
        raise ValueError(f"uncompact_caches: k_cache must have shape [B, H, D/x, S, x] with D = {size}, got {k_cache}")
    plain, chunked = (count, heads, length, size), (count, heads, chunks, length, chunk_size)
    if compact_k not in (plain, chunked):
        raise ValueError(f"uncompact_caches: compact_k must have shape {plain} or {chunked}, got {compact_k}")
    if length > capacity:
        raise ValueError(f"uncompact_caches: compact_v must have at most the caches' {capacity} steps, got {length}")


def _cache_faults(
    k_cache: jax.Array,
    v_cache: jax.Array,
    compact_k: jax.Array,
    compact_v: jax.Array,
    index: jax.Array,
    local_batch_size: jax.Array,
    ite: jax.Array,
) -> Iterator[Fault]:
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
    """Fills the first `L` steps of the caches' row `b` from compact row `r`:

        r = batch_to_compact[b] - ite * local_batch_size

    A row is filled only where `r` lies in `[0, local_batch_size)`, and all else is kept. It costs only the steps
    written when the caches are donated or carried by a loop.

    In FasterTransformer: `invokeUnCompactCaches`.

    Args:
        k_cache: `[B, H, D/x, S, x]`: each head in chunks of `x`.
        v_cache: `[B, H, S, D]`.
        compact_k: `[C, H, L, D]`, or in the cache's layout, `[C, H, D/x, L, x]`.
        compact_v: `[C, H, L, D]`, with `L <= S`.
        batch_to_compact: Integers `[B]`, as `find_context_dups` gives them.
        local_batch_size: How many distinct rows an iteration computes. By default, `C`.
        ite: The iteration, from 0.

    Returns:
        `(k_cache, v_cache)`.
    """
    if local_batch_size is None:
        local_batch_size = axis_size(compact_v, 0)
    operands = (k_cache, v_cache, compact_k, compact_v, batch_to_compact, local_batch_size, ite)
    return _UNCOMPACT_CACHES(*operands, implementation=implementation)


ref_find_context_dups = twin(find_context_dups)
ref_compact_inputs = twin(compact_inputs)
ref_uncompact_outputs = twin(uncompact_outputs)
ref_uncompact_caches = twin(uncompact_caches)
