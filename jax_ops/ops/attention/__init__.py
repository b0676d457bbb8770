"""Attention. `variant.py` says what is computed, and each form says where its sequences lie."""

from jax_ops.ops.attention.flax_layers import Segments, flax_attention
from jax_ops.ops.attention.packed import (
    ref_varlen_attention,
    ref_varlen_attention_qkv,
    varlen_attention,
    varlen_attention_qkv,
)
from jax_ops.ops.attention.padded import dot_product_attention, ref_dot_product_attention

__all__ = [
    "Segments",
    "dot_product_attention",
    "flax_attention",
    "ref_dot_product_attention",
    "ref_varlen_attention",
    "ref_varlen_attention_qkv",
    "varlen_attention",
    "varlen_attention_qkv",
]
