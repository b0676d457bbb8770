"""Flax NNX modules that read and write transformers checkpoints and compute on packed tokens."""

from jax_ops.engine.dealing import pack_for_devices
from jax_ops.models.bert import Bert
from jax_ops.models.decoder import Bloom, Gpt2, Llama

__all__ = ["Bert", "Bloom", "Gpt2", "Llama", "pack_for_devices"]
