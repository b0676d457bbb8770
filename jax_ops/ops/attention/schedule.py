"""The work lists of the CUDA kernels (ffi/attention/schedule.h). XLA computes equal ones once for all layers.

The queries own the tiles, or with `by_key` the keys.
"""

import jax
import jax.numpy as jnp

from jax_ops._core.lowering import call_handler
from jax_ops.ops.attention.variant import Window

_TILE_ROWS = 64  # kTileRows
_TILE_INTS = 8


def _tiles(capacity: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((1 + capacity, _TILE_INTS), jnp.int32)]  # their count comes first


def packed_schedule(
    offsets_q: jax.Array, offsets_k: jax.Array, *, queries: int, keys: int, window: Window, by_key: bool
) -> jax.Array:
    """For packed arrays of `queries` and `keys` rows."""
    rows = keys if by_key else queries
    spans = len(offsets_q) + 1  # the sequences, and the rows before and after them
    attrs = {"queries": queries, "keys": keys, "by_key": by_key, **window._asdict()}
    capacity = min(rows, rows // _TILE_ROWS + spans)
    return call_handler("attention_schedule", _tiles(capacity), [offsets_q, offsets_k], attrs)[0]


def padded_schedule(
    query_lengths: jax.Array | None,
    key_lengths: jax.Array | None,
    segment_ids: jax.Array | None,
    *,
    batch: int,
    queries: int,
    keys: int,
    window: Window,
    by_key: bool,
) -> jax.Array:
    """For arrays of `[batch, queries]` and `[batch, keys]` rows."""
    width = keys if by_key else queries
    if segment_ids is None:
        capacity, workspace = batch * min(width, width // _TILE_ROWS + 2), None
    else:  # each token may be a run of its own
        capacity, workspace = batch * width, 4 * batch * width
    attrs = {"batch": batch, "queries": queries, "keys": keys, "by_key": by_key, **window._asdict()}
    operands = [query_lengths, key_lengths, segment_ids]
    return call_handler("padded_attention_schedule", _tiles(capacity), operands, attrs, workspace_bytes=workspace)[0]
