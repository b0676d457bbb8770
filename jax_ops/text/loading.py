"""`jax_ops.load`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import gpus
from jax_ops.checkpoint.reading import Checkpoint, Source, as_dtype
from jax_ops.engine.memory import out_of_memory_advice
from jax_ops.engine.requests import as_count
from jax_ops.models import bert_config
from jax_ops.models.decoder import DECODERS
from jax_ops.text.decoder import DecoderModel
from jax_ops.text.encoder import EncoderModel
from jax_ops.text.model import TextModel

_MODELS: dict[str, Callable[..., TextModel]] = {
    **dict.fromkeys(bert_config.MODEL_TYPES, EncoderModel),
    **dict.fromkeys(DECODERS, DecoderModel),
}


def load(
    source: Source, revision: str | None = None, dtype: Any = None, *, max_batch_tokens: int | None = None
) -> TextModel:
    """A model that takes texts, from a hub id or a folder. Its `tasks` tell which of its methods it can serve.

    Args:
        revision: A branch, tag or commit on the hub.
        dtype: A float type or its name; by default bfloat16 on a GPU from Ampere on, and otherwise float32.
        max_batch_tokens: The tokens that a device works on at a time, which bound the memory in use.
    """
    if dtype is None:
        is_slow_in_bfloat16 = jax.local_devices()[0].platform == "cpu" or gpus.common().capability < gpus.AMPERE
        dtype = jnp.float32 if is_slow_in_bfloat16 else jnp.bfloat16
    dtype = as_dtype(dtype)
    if max_batch_tokens is not None:
        max_batch_tokens = as_count("max_batch_tokens", max_batch_tokens)
    checkpoint = Checkpoint(source, revision)
    if checkpoint.model_type not in _MODELS:
        supported = ", ".join(sorted(_MODELS))
        raise checkpoint.error(f"the model type {checkpoint.model_type!r} is not supported, only {supported}")
    with out_of_memory_advice("the weights do not fit, so choose a 16-bit dtype or a smaller model"):
        return _MODELS[checkpoint.model_type](checkpoint, dtype, max_batch_tokens)
