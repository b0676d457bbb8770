"""Arithmetic on ragged batches, and what is derived from their sizes."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, Problem, twin, values
from jax_ops._core.arguments import as_index, as_size
from jax_ops.ops import costs
from jax_ops.ops.ragged.batch import Ragged, keep_rows
from jax_ops.ops.ragged.checks import checked_real_rows, require_ragged

_LARGEST = int(np.iinfo(np.int32).max)


_ADD = Op(
    "nested_add",
    "x: Float[T ...], y: Float[T ...], real: Bool[T] -> Float[T ...]",
    lambda x, y, real: keep_rows(x + y, real),
    independent=["T", "..."],
    aliases={"x": 0},
    prefer_reference=costs.on_gpu,
)


def nested_add(x: Ragged, y: Ragged, *, implementation: Implementation = None) -> Ragged:
    """`x + y`, row by row, in `x`'s buffer.

    In PyTorch: `NestedTensor_add_NestedTensor_in_place`.

    Args:
        x: Ragged `[T, ...]`.
        y: Ragged, with the shape and the offsets of `x`.

    Returns:
        Ragged `[T, ...]`.
    """
    real = checked_real_rows("nested_add", x)
    require_ragged("nested_add", "y", y)
    if x.offsets.shape != y.offsets.shape:
        raise ValueError(
            f"nested_add: y.offsets must have the shape {x.offsets.shape} of x.offsets, got {y.offsets.shape}"
        )
    values.report("nested_add", _different_offsets(as_index(x.offsets), as_index(y.offsets)))
    return Ragged(_ADD(x.values, y.values, real, implementation=implementation), x.offsets, x.max_len)


@jax.jit
def _different_offsets(wanted: jax.Array, offsets: jax.Array) -> Fault:
    return Fault.where(offsets != wanted, offsets, "y.offsets must equal x.offsets, but differs where it holds {}")


def _softmax(scores: jax.Array, lengths: jax.Array) -> jax.Array:
    real = jnp.arange(scores.shape[-1]) < lengths[:, None]
    corner = real[:, None, :, None] & real[:, None, None, :]
    wide = jnp.where(corner, scores.astype(jnp.float32), -jnp.inf)
    top = jax.lax.stop_gradient(wide).max(-1, keepdims=True, initial=-jnp.inf)
    weights = jnp.exp(wide - jnp.where(top == -jnp.inf, 0, top))
    sums = weights.sum(-1, keepdims=True)
    return jnp.where(corner, weights / jnp.where(sums == 0, 1, sums), 0).astype(scores.dtype)


_SOFTMAX = Op(
    "nested_softmax",
    "scores: Float[B H S S], lengths: Index[B] -> Float[B H S S]",
    _softmax,
    independent=["B", "H"],
    faults=lambda scores, lengths: [values.lengths_outside("lengths", lengths, "S", scores.shape[-1])],
)


def nested_softmax(scores: jax.Array, lengths: jax.Array, *, implementation: Implementation = None) -> jax.Array:
    """`out[b, h, i, :n] = softmax(scores[b, h, i, :n])` for each `i < n`, where `n = lengths[b]`.

    In PyTorch: `NestedTensor_softmax_dropout`, which drops nothing either.

    Args:
        scores: `[B, H, S, S]`.
        lengths: Integers `[B]`, from 0 to `S`.

    Returns:
        An array like `scores`, with zeros outside each `n` × `n` corner, and in a row whose scores are all `-inf`.
    """
    return _SOFTMAX(scores, lengths, implementation=implementation)


def _running_totals(sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The running sum of the rows' products, and from where on it is past int32. Needs no 64-bit type."""
    too_many = np.uint32(_LARGEST + 1)
    counts = jnp.ones(len(sizes), jnp.uint32)
    factors = sizes if sizes.ndim == 2 else sizes[:, None]
    for factor in jnp.maximum(factors, 0).astype(jnp.uint32).T:
        counts = jnp.where(factor > too_many // jnp.maximum(counts, 1), too_many, counts * factor)
    totals = jnp.cumsum(counts, dtype=jnp.uint32)  # the first total past int32 has not wrapped yet
    return totals.astype(jnp.int32), jax.lax.cummax(totals // too_many) > 0


def _offsets(sizes: jax.Array, *, extra_elements: int) -> jax.Array:
    totals, overflowed = _running_totals(sizes)
    totals = jnp.where(overflowed, _LARGEST, totals)
    offsets = jnp.pad(totals, (1, 0))
    return jnp.pad(offsets, (0, extra_elements), mode="edge")


def _size_faults(sizes: jax.Array, *, extra_elements: int) -> Iterator[Fault]:
    yield Fault.where(sizes < 0, sizes, "sizes must not be negative, got {}")
    _, overflowed = _running_totals(sizes)
    yield Fault.where(overflowed, (~overflowed).sum(dtype=jnp.int32), "the total of sizes passes int32 at row {}")


def _check_sizes(problem: Problem) -> None:
    if len(problem["..."]) > 1:
        raise ValueError(f"batch_offsets: sizes must have shape [B] or [B, r], got {problem.operands[0].shape}")


_OFFSETS = Op(
    "batch_offsets",
    "sizes: Index[B ...] -> Index[1+B+extra_elements]",
    _offsets,
    check=_check_sizes,
    faults=_size_faults,
    prefer_reference=costs.long_scan,
)


def batch_offsets(sizes: jax.Array, extra_elements: int = 0, *, implementation: Implementation = None) -> jax.Array:
    """`out[b] = sum(sizes[:b])`: where each sequence starts in a packed array, and then where the last one ends.

    A total past int32 is a wrong value; under `jit` it stops at the largest int32.

    In PyTorch: `NestedTensor_batch_offsets_from_size_tensor`.

    Args:
        sizes: Integers `[B]`. Or `[B, r]`, where a sequence's size is the product of its row.
        extra_elements: Static. How many more times the total is repeated at the end.

    Returns:
        int32 `[1 + B + extra_elements]`.
    """
    extra_elements = as_size("batch_offsets", "extra_elements", extra_elements)
    offsets = _OFFSETS(sizes, extra_elements=extra_elements, implementation=implementation)
    holds_jax_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(sizes))
    given = sizes if holds_jax_array else np.asarray(sizes)
    # The op sees a wider size as the largest int32, which on its own would be a valid total.
    if getattr(given, "dtype", None) in (np.int64, np.uint32, np.uint64):
        too_large = jnp.any(given > given.dtype.type(_LARGEST))
        values.report("batch_offsets", Fault(too_large, jnp.int32(_LARGEST), "sizes passes int32, which ends at {}"))
    return offsets


_TO_MASK = Op(
    "nested_to_mask",
    "offsets: Index[B+1] -> Bool[B length]",
    lambda offsets, *, length, **limits: jnp.arange(length) >= jnp.diff(offsets)[:, None],
    faults=functools.partial(values.wrong_offsets, "x.offsets"),
    prefer_reference=costs.on_gpu,
)


def nested_to_mask(x: Ragged, length: int | None = None, *, implementation: Implementation = None) -> jax.Array:
    """`out[b, s] = s >= x.lengths[b]`: the mask that is **True at padding**.

    In PyTorch: `NestedTensor_to_mask`.

    Args:
        x: Ragged. Its values are not read.
        length: Static; by default, `x.max_len`. A longer sequence is a wrong value.

    Returns:
        bool `[B, length]`.
    """
    require_ragged("nested_to_mask", "x", x)
    length = x.max_len if length is None else length
    return _TO_MASK(x.offsets, length=length, max_len=x.max_len, rows=len(x.values), implementation=implementation)


ref_nested_add = twin(nested_add)
ref_nested_softmax = twin(nested_softmax)
ref_batch_offsets = twin(batch_offsets)
ref_nested_to_mask = twin(nested_to_mask)
