"""Flax NNX modules that read and write transformers checkpoints and compute on packed tokens."""

from jax_ops.models.batches import pack_for_devices
from jax_ops.models.bert import Bert

__all__ = ["Bert", "pack_for_devices"]
