"""Fused kernels for ragged batches in JAX.

The public names are those listed here and in `jax_ops.models`. Importing this module imports neither Flax
nor a tokenizer, and starts no backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jax_ops.ops.attention import (
    ref_varlen_attention,
    ref_varlen_attention_qkv,
    varlen_attention,
    varlen_attention_qkv,
)
from jax_ops.ops.cache import kv_append, ref_kv_append
from jax_ops.ops.linear import bert_linear_residual, ref_bert_linear_residual
from jax_ops.ops.logits import bert_unpack_start_end_logits, ref_bert_unpack_start_end_logits
from jax_ops.ops.norm import bert_add_norm, bert_embedding, ref_bert_add_norm, ref_bert_embedding
from jax_ops.ops.packed import Ragged
from jax_ops.ops.ragged import (
    jagged_to_padded_dense,
    padded_dense_to_jagged,
    ref_jagged_to_padded_dense,
    ref_padded_dense_to_jagged,
)

if TYPE_CHECKING:
    from jax_ops.text import Answer, Classification, Generation, load

_TEXT_NAMES = ("Answer", "Classification", "Generation", "load")

__all__ = [
    "Ragged",
    "bert_add_norm",
    "bert_embedding",
    "bert_linear_residual",
    "bert_unpack_start_end_logits",
    "jagged_to_padded_dense",
    "kv_append",
    "padded_dense_to_jagged",
    "ref_bert_add_norm",
    "ref_bert_embedding",
    "ref_bert_linear_residual",
    "ref_bert_unpack_start_end_logits",
    "ref_jagged_to_padded_dense",
    "ref_kv_append",
    "ref_padded_dense_to_jagged",
    "ref_varlen_attention",
    "ref_varlen_attention_qkv",
    "varlen_attention",
    "varlen_attention_qkv",
]


def __getattr__(name: str) -> Any:
    if name in _TEXT_NAMES:  # on first use, because they bring in Flax and the tokenizers
        return getattr(importlib.import_module("jax_ops.text"), name)
    raise AttributeError(f"module 'jax_ops' has no attribute {name!r}")
