"""Between packed and padded layouts."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import Fault, Implementation, Op, twin
from jax_ops._core.arguments import as_index
from jax_ops._core.values import wrong_offsets
from jax_ops.ops.ragged.batch import pack_rows, pad_rows

_TO_PADDED = Op(
    "jagged_to_padded_dense",
    "values: Data[T ...], offsets: Index[B+1], padding_value: Data[] -> Data[B max_length ...]",
    lambda values, offsets, padding, *, max_length: pad_rows(values, offsets, max_length, padding),
    independent=["..."],
    faults=lambda values, offsets, padding, *, max_length: wrong_offsets("offsets", offsets, len(values)),
)


def jagged_to_padded_dense(
    values: jax.Array,
    offsets: jax.Array,
    max_length: int,
    padding_value: ArrayLike = 0,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`out[b, s] = values[offsets[b] + s]` inside each sequence, and `padding_value` past its end.

    In PyTorch: `torch.ops.aten._jagged_to_padded_dense_forward`.

    Args:
        values: Packed `[T, ...]`.
        offsets: Integers `[B + 1]`, from 0.
        max_length: Static. Longer sequences are cut.
        padding_value: A number, which is cast to the type of `values`.

    Returns:
        `[B, max_length, ...]`.
    """
    padding = jnp.asarray(padding_value).astype(jnp.result_type(values))
    return _TO_PADDED(values, offsets, padding, max_length=max_length, implementation=implementation)


def _jagged_faults(padded: jax.Array, offsets: jax.Array, *, total_length: int) -> Iterator[Fault]:
    yield Fault.where(offsets > total_length, offsets, f"offsets reaches {{}}, past total_length = {total_length}")
    yield from wrong_offsets("offsets", offsets, total_length, S=padded.shape[1])


_TO_JAGGED = Op(
    "padded_dense_to_jagged",
    "padded: Data[B S ...], offsets: Index[B+1] -> Data[total_length ...]",
    lambda padded, offsets, *, total_length: pack_rows(padded, offsets, total_length),
    independent=["..."],
    faults=_jagged_faults,
)


def padded_dense_to_jagged(
    padded: jax.Array, offsets: jax.Array, total_length: int | None = None, *, implementation: Implementation = None
) -> jax.Array:
    """`out[offsets[b] + s] = padded[b, s]` inside each sequence: the inverse of `jagged_to_padded_dense`.

    In PyTorch: `torch.ops.aten._padded_dense_to_jagged_forward`.

    Args:
        padded: `[B, S, ...]`.
        offsets: Integers `[B + 1]`, from 0. No sequence is longer than `S`.
        total_length: Static. By default `offsets[-1]`, which needs concrete offsets.

    Returns:
        Packed `[total_length, ...]`, with zeros in the spare rows.
    """
    if total_length is None:
        if isinstance(offsets, jax.core.Tracer):
            raise TypeError("padded_dense_to_jagged: total_length must be given when offsets is traced, got None")
        total_length = int(jax.device_get(as_index(offsets)).max(initial=0))
    return _TO_JAGGED(padded, offsets, total_length=total_length, implementation=implementation)


ref_jagged_to_padded_dense = twin(jagged_to_padded_dense)
ref_padded_dense_to_jagged = twin(padded_dense_to_jagged)
