"""The logits of extractive question answering."""

from typing import Any

import jax
import jax.numpy as jnp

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


def bert_unpack_start_end_logits(
    logits: jax.Array,
    cu_seq_lens: jax.Array,
    max_seq_len: int,
    *,
    fill: Any = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Packed `logits[T, 2]` as `(start, end)`, each `[B, max_seq_len]`.

    Padding holds `fill`: by default the type's lowest finite value, so that an argmax never picks it.

    In ixformer: `bert_unpack_start_end_logits`.
    """
    dtype = jnp.result_type(logits)
    if fill is None:
        fill = jnp.iinfo(dtype).min if dtype.kind in "iu" else False if dtype.kind == "b" else jnp.finfo(dtype).min
    return _UNPACK(
        logits, cu_seq_lens, jnp.asarray(fill, dtype), max_seq_len=max_seq_len, implementation=implementation
    )


ref_bert_unpack_start_end_logits = twin(bert_unpack_start_end_logits)
