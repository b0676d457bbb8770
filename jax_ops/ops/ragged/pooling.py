"""One vector for each sequence of a packed batch."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.values import wrong_offsets
from jax_ops.ops.ragged.batch import Ragged, locate_rows, take_rows
from jax_ops.ops.ragged.checks import require_ragged

_ONE_ROW_MODES = ("cls", "last")
_MODES = ("mean", "max", *_ONE_ROW_MODES)


def _pool(values: jax.Array, offsets: jax.Array, *, mode: str, max_len: int) -> jax.Array:
    offsets = offsets.clip(0, len(values))  # as the kernel reads wrong ones
    lengths = jnp.diff(offsets)
    if mode in _ONE_ROW_MODES:
        rows = offsets[:-1] if mode == "cls" else offsets[1:] - 1
        return take_rows(values, rows, lengths > 0).astype(jnp.float32)
    segments, _ = locate_rows(offsets, len(values))
    values = jnp.where(segments[:, None] < len(lengths), values, 0).astype(jnp.float32)
    if mode == "max":
        return jnp.where(lengths[:, None] > 0, jax.ops.segment_max(values, segments, len(lengths)), 0)
    return jax.ops.segment_sum(values, segments, len(lengths)) / jnp.maximum(lengths[:, None], 1)


def _faults(values: jax.Array, offsets: jax.Array, *, mode: str, max_len: int) -> Iterator[Fault]:
    return wrong_offsets("x.offsets", offsets, len(values), max_len=max_len)


_POOL = Op(
    "nested_pool",
    "x: Float[T E], offsets: Index[B+1] -> F32[B E]",
    _pool,
    independent=["E"],
    faults=_faults,
    prefer_reference=lambda problem, platform: platform == "cuda" and problem["mode"] in _ONE_ROW_MODES,
)


def nested_pool(x: Ragged, mode: str = "mean", *, implementation: Implementation = None) -> jax.Array:
    """`out[b] = pool(x.values[x.offsets[b]:x.offsets[b + 1]])`, column by column.

    Args:
        x: Ragged `[T, E]`.
        mode: `"mean"`, `"max"`, `"cls"` for a sequence's first row, or `"last"` for its last.

    Returns:
        float32 `[B, E]`, with zeros for an empty sequence.
    """
    require_ragged("nested_pool", "x", x)
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"nested_pool: mode must be one of {', '.join(map(repr, _MODES))}, got {mode!r}")
    return _POOL(x.values, x.offsets, mode=mode, max_len=x.max_len, implementation=implementation)


ref_nested_pool = twin(nested_pool)
