"""Attention. `variant.py` says what is computed, and each form says where its sequences lie."""

from jax_ops.ops.attention.packed import (
    ref_varlen_attention,
    ref_varlen_attention_qkv,
    varlen_attention,
    varlen_attention_qkv,
)

__all__ = ["ref_varlen_attention", "ref_varlen_attention_qkv", "varlen_attention", "varlen_attention_qkv"]
