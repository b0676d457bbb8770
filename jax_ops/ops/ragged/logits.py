"""The logits of extractive question answering."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import Implementation, Op, twin
from jax_ops._core.values import wrong_offsets
from jax_ops.ops import costs
from jax_ops.ops.ragged.batch import pad_rows

_UNPACK = Op(
    "bert_unpack_start_end_logits",
    "logits: Data[T 2], cu_seq_lens: Index[B+1], fill: Data[] -> Data[B max_seq_len], Data[B max_seq_len]",
    lambda logits, offsets, fill, *, max_seq_len: jnp.unstack(pad_rows(logits, offsets, max_seq_len, fill), axis=-1),
    faults=lambda logits, offsets, fill, **limit: wrong_offsets("cu_seq_lens", offsets, len(logits), **limit),
    prefer_reference=costs.on_gpu,
)


def _lowest(dtype: np.dtype) -> ArrayLike:
    if dtype.kind == "b":
        return False
    return jnp.iinfo(dtype).min if dtype.kind in "iu" else jnp.finfo(dtype).min


def bert_unpack_start_end_logits(
    logits: jax.Array,
    cu_seq_lens: jax.Array,
    max_seq_len: int,
    *,
    fill: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`start[b, s], end[b, s] = logits[cu_seq_lens[b] + s]`: the two columns of packed logits, each padded.

    In ixformer: `bert_unpack_start_end_logits`.

    Args:
        logits: `[T, 2]`.
        cu_seq_lens: `[B + 1]`, the offsets of the sequences.
        max_seq_len: Static. No sequence is longer than this.
        fill: The number in padding. By default the type's lowest finite value, so that an argmax never picks it.

    Returns:
        `(start, end)`, each `[B, max_seq_len]`.
    """
    dtype = jnp.result_type(logits)
    if fill is None:
        fill = _lowest(dtype)
    padding = jnp.asarray(fill, dtype)
    return _UNPACK(logits, cu_seq_lens, padding, max_seq_len=max_seq_len, implementation=implementation)


ref_bert_unpack_start_end_logits = twin(bert_unpack_start_end_logits)
