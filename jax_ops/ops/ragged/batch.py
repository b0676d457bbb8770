"""`Ragged`, the packed batch, and the jnp index arithmetic that references share."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core.arguments import Array, Numbers, as_index, as_size, as_static
from jax_ops._core.export import serializable
from jax_ops.ops.ragged.many_arrays import concatenate_many, split_many


@serializable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """Sequences of different lengths, packed end to end. A pytree whose `max_len` is static.

    Attributes:
        values: `[T, ...]`. Rows from `offsets[-1]` on are spare, and may hold anything.
        offsets: `[B + 1]`, from 0: sequence `b` is `values[offsets[b]:offsets[b + 1]]`.
        max_len: No sequence is longer than this.
    """

    values: jax.Array
    offsets: jax.Array
    max_len: int

    def __post_init__(self) -> None:
        offsets = as_index(self.offsets) if not isinstance(self.offsets, jax.Array) else self.offsets
        if offsets.dtype.kind not in "iu":
            raise TypeError(f"Ragged: offsets must be int32 or int64, got {offsets.dtype}")
        if offsets.ndim != 1 or not offsets.size:
            raise ValueError(f"Ragged: offsets must have shape [B+1], got {offsets.shape}")
        if not np.ndim(self.values):
            raise ValueError("Ragged: values must have shape [T, ...], got ()")
        max_len = as_static("Ragged", "max_len", self.max_len)
        if not isinstance(max_len, int) or max_len < 0:
            raise ValueError(f"Ragged: max_len must be an integer from 0 on, got {max_len!r}")
        object.__setattr__(self, "offsets", offsets)
        object.__setattr__(self, "max_len", max_len)

    @classmethod
    def from_list(
        cls,
        arrays: Sequence[Numbers],
        capacity: int | None = None,
        *,
        max_len: int | None = None,
        sequences: int | None = None,
    ) -> "Ragged":
        """Packs arrays that differ in their first axis only.

        Each size is by default just enough. Batches for which all three are given share one compiled program.

        Args:
            arrays: The sequences, each `[length, ...]`.
            capacity: `T`. The spare rows are zeros.
            max_len: No sequence may be longer.
            sequences: `B`. Empty sequences follow those of `arrays`.

        Returns:
            The batch.
        """
        on_device = any(isinstance(array, jax.Array) for array in arrays)
        members: list[Array] = [jnp.asarray(array) if on_device else np.asarray(array) for array in arrays]
        for i, member in enumerate(members):
            if not member.ndim:
                raise ValueError(f"Ragged.from_list: arrays[{i}] must have shape [length, ...], got ()")
        lengths = [len(member) for member in members]
        # An empty Python list says nothing of the type or the row shape.
        typed = {i: member for i, member in enumerate(members) if len(member) or hasattr(arrays[i], "dtype")}
        if not typed:
            typed = {0: np.zeros(0, np.int32)}
        like = next(iter(typed.values()))
        for i, member in typed.items():
            if member.shape[1:] != like.shape[1:]:
                raise ValueError(
                    f"Ragged.from_list: arrays[{i}] must have rows of shape {like.shape[1:]}, got {member.shape}"
                )
        capacity = _at_least("capacity", capacity, sum(lengths), "the arrays have {} rows")
        max_len = _at_least("max_len", max_len, max(lengths, default=0), "the longest array has {} rows")
        sequences = _at_least("sequences", sequences, len(lengths), "there are {} arrays")
        lengths += [0] * (sequences - len(lengths))
        spare_shape = (capacity - sum(lengths), *like.shape[1:])
        values: Array
        if on_device:
            values = concatenate_many([*map(jnp.asarray, typed.values()), jnp.zeros(spare_shape, like.dtype)])
        else:
            values = np.concatenate([*typed.values(), np.zeros(spare_shape, like.dtype)])
        if values.dtype == np.int64 and not jax.config.read("jax_enable_x64"):
            values = as_index(values)
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        return cls(jnp.asarray(values), jnp.asarray(offsets), max_len)

    def to_list(self) -> list[jax.Array]:
        """The sequences, without the spare rows. Needs concrete offsets."""
        offsets, rows = np.asarray(self.offsets).tolist(), len(self.values)
        sizes = np.diff([0, *offsets, rows]).tolist()
        if min(sizes) < 0:
            raise ValueError(f"Ragged.to_list: offsets must not decrease, and must lie within the {rows} packed rows")
        if isinstance(self.values, jax.core.Tracer):  # the gradient of each slice would be as large as all the values
            return split_many(self.values, sizes)[1:-1]
        values = jnp.asarray(self.values)
        # Slices compile once for each length, and splits once for each list of lengths.
        return [jax.lax.dynamic_slice_in_dim(values, start, end - start) for start, end in itertools.pairwise(offsets)]

    @property
    def lengths(self) -> jax.Array:
        """`[B]`."""
        return jnp.diff(self.offsets)

    @property
    def segment_ids(self) -> jax.Array:
        """`[T]`: the sequence of each row; `B` in spare rows."""
        return locate_rows(self.offsets, self.values.shape[0])[0]

    @property
    def position_ids(self) -> jax.Array:
        """`[T]`: the place of each row in its sequence; 0 in spare rows."""
        return locate_rows(self.offsets, self.values.shape[0])[1]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, jax.Array]], int]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("values", "offsets")], self.max_len

    @classmethod
    def tree_unflatten(cls, max_len: int, leaves: Sequence[object]) -> "Ragged":
        ragged = object.__new__(cls)  # skips the checks: transformations put stacks and placeholders here
        values, offsets = leaves
        ragged.__dict__.update(values=values, offsets=offsets, max_len=max_len)
        return ragged


def _at_least(name: str, given: int | None, needed: int, reason: str) -> int:
    """One of `from_list`'s sizes. `reason` has a `{}` for `needed`."""
    size = needed if given is None else as_size("Ragged.from_list", name, given)
    if size < needed:
        raise ValueError(f"Ragged.from_list: {name} is {size}, but {reason.format(needed)}")
    return size


def locate_rows(offsets: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """The sequence and the position of each packed row: `B` and 0 for a spare one."""
    offsets, row = jnp.asarray(offsets, jnp.int32), jnp.arange(rows, dtype=jnp.int32)
    segments = jnp.searchsorted(offsets[1:], row, side="right", method="scan_unrolled").astype(jnp.int32)
    return segments, jnp.where(segments < len(offsets) - 1, row - offsets[segments], 0)


def real_rows(offsets: jax.Array, rows: int) -> jax.Array:
    """`[rows]`: True where a packed row belongs to a sequence, and False where it is spare."""
    return jnp.arange(rows) < offsets[-1]


def keep_rows(values: jax.Array, real: jax.Array) -> jax.Array:
    """`values[T, ...]` with zeros where `real[T]` is False."""
    real = real.reshape(len(values), *[1] * (values.ndim - 1))
    return jnp.where(real, values, jnp.zeros((), values.dtype))


def clear_spare_rows(x: Ragged) -> Ragged:
    """`x` with zeros in its spare rows, whatever they held."""
    return Ragged(keep_rows(x.values, real_rows(x.offsets, len(x.values))), x.offsets, x.max_len)


def take_rows(source: jax.Array, index: jax.Array, real: ArrayLike, fill: ArrayLike = 0) -> jax.Array:
    """`source[index]` where `real` holds and the index is in range, and `fill` elsewhere."""
    real = (index >= 0) & (index < len(source)) & real
    if not source.size:
        return jnp.full((*index.shape, *source.shape[1:]), fill, source.dtype)
    real = real.reshape(real.shape + (1,) * (source.ndim - 1))
    return jnp.where(real, jnp.take(source, index, axis=0, mode="clip"), jnp.asarray(fill, source.dtype))


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, where an id outside the table gives NaN, or 0 among integers."""
    return take_rows(table, ids, True, jnp.nan if jnp.issubdtype(table.dtype, jnp.inexact) else 0)


def pad_rows(values: jax.Array, offsets: jax.Array, length: int, fill: ArrayLike = 0) -> jax.Array:
    """Packed `[T, ...]` as padded `[B, length, ...]`."""
    index = offsets[:-1, None] + jnp.arange(length, dtype=offsets.dtype)
    return take_rows(values, index, index < offsets[1:, None], fill)


def pack_rows(padded: jax.Array, offsets: jax.Array, rows: int, fill: ArrayLike = 0) -> jax.Array:
    """Padded `[B, S, ...]` as packed `[rows, ...]`, with `fill` in the spare rows."""
    batch, length, *row_shape = padded.shape
    segments, positions = locate_rows(offsets, rows)
    real = (segments < batch) & (positions >= 0) & (positions < length)
    return take_rows(padded.reshape(batch * length, *row_shape), segments * length + positions, real, fill)
