"""Arithmetic on ragged batches, and what is derived from their sizes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import Fault, Implementation, Op, Problem, twin, values
from jax_ops._core.arguments import as_index, as_size
from jax_ops.ops import costs
from jax_ops.ops.ragged.batch import Ragged

_LARGEST = int(np.iinfo(np.int32).max)


def require_ragged(op_name: str, name: str, x: Any) -> None:
    if not isinstance(x, Ragged):
        raise TypeError(f"{op_name}: {name} must be a Ragged, got {type(x).__name__}")


def real_rows(op_name: str, x: Ragged) -> jax.Array:
    """bool `[T]`, after checking the offsets. Unlike offsets, this can be sharded along with the values."""
    require_ragged(op_name, "x", x)
    real, faults = _survey(as_index(x.offsets), len(x.values), x.max_len)
    for fault in faults:
        values.report(op_name, fault)
    return real


@functools.partial(jax.jit, static_argnums=(1, 2))
def _survey(offsets: jax.Array, rows: int, max_len: int) -> tuple[jax.Array, list[Fault]]:
    return jnp.arange(rows) < offsets[-1], list(values.wrong_offsets("x.offsets", offsets, rows, max_len=max_len))


def keep_rows(x: jax.Array, real: jax.Array) -> jax.Array:
    """`x[T, ...]` with zeros where `real[T]` is False."""
    return jnp.where(real.reshape(len(x), *[1] * (x.ndim - 1)), x, 0)


_ADD = Op(
    "nested_add",
    "x: Float[T ...], y: Float[T ...], real: Bool[T] -> Float[T ...]",
    lambda x, y, real: keep_rows(x + y, real),
    independent=["T", "..."],
    aliases={"x": 0},
    prefer_reference=costs.on_gpu,
)


def nested_add(x: Ragged, y: Ragged, *, implementation: Implementation = None) -> Ragged:
    """The sum of two ragged batches with the same offsets, in `x`'s buffer.

    In PyTorch: `NestedTensor_add_NestedTensor_in_place`.
    """
    real = real_rows("nested_add", x)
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
    """Softmax over the last axis of `scores[B, H, S, S]`, inside each `lengths[b]` × `lengths[b]` corner.

    The rest is zero, and so is a row whose scores are all minus infinity.

    In PyTorch: `NestedTensor_softmax_dropout`, which drops nothing either.
    """
    return _SOFTMAX(scores, lengths, implementation=implementation)


def _running_totals(sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The running sum of the rows' products, and from where on it is past int32. Needs no 64-bit type."""
    too_many = np.uint32(_LARGEST + 1)
    counts = jnp.ones(len(sizes), jnp.uint32)
    for factor in jnp.maximum(sizes if sizes.ndim == 2 else sizes[:, None], 0).astype(jnp.uint32).T:
        counts = jnp.where(factor > too_many // jnp.maximum(counts, 1), too_many, counts * factor)
    totals = jnp.cumsum(counts, dtype=jnp.uint32)  # the first total past int32 has not wrapped yet
    return totals.astype(jnp.int32), jax.lax.cummax(totals // too_many) > 0


def _offsets(sizes: jax.Array, *, extra_elements: int) -> jax.Array:
    totals, overflowed = _running_totals(sizes)
    return jnp.pad(jnp.pad(jnp.where(overflowed, _LARGEST, totals), (1, 0)), (0, extra_elements), mode="edge")


def _size_faults(sizes: jax.Array, *, extra_elements: int) -> Iterator[Fault]:
    yield Fault.where(sizes < 0, sizes, "sizes must not be negative, got {}")
    overflowed = _running_totals(sizes)[1]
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
    """int32 `[1 + B + extra_elements]`: 0, then the running sum of `sizes[B]`, or of the row products of `sizes[B, r]`.

    Extra elements repeat the total. A total past int32 is a wrong value; under `jit` it stops at the largest int32.

    In PyTorch: `NestedTensor_batch_offsets_from_size_tensor`.
    """
    extra_elements = as_size("batch_offsets", "extra_elements", extra_elements)
    offsets = _OFFSETS(sizes, extra_elements=extra_elements, implementation=implementation)
    given = sizes if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(sizes)) else np.asarray(sizes)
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
    """bool `[B, length]`, **True at padding**. `length` defaults to `x.max_len`; a longer sequence is a wrong value.

    In PyTorch: `NestedTensor_to_mask`.
    """
    require_ragged("nested_to_mask", "x", x)
    length = x.max_len if length is None else length
    return _TO_MASK(x.offsets, length=length, max_len=x.max_len, rows=len(x.values), implementation=implementation)


ref_nested_add = twin(nested_add)
ref_nested_softmax = twin(nested_softmax)
ref_batch_offsets = twin(batch_offsets)
ref_nested_to_mask = twin(nested_to_mask)
