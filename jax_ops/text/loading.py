"""`jax_ops.load`."""

import jax
from jax.typing import DTypeLike

from jax_ops._core import gpus
from jax_ops.checkpoint.reading import Checkpoint, Source, as_dtype
from jax_ops.engine.memory import out_of_memory_advice
from jax_ops.engine.requests import as_count
from jax_ops.models.decoder import Decoder
from jax_ops.models.registry import find_family
from jax_ops.text.decoder import DecoderModel
from jax_ops.text.encoder import EncoderModel
from jax_ops.text.model import TextModel
from jax_ops.text.tokenize.settings import TokenizerSettings


def load(
    source: Source, revision: str | None = None, dtype: DTypeLike | None = None, *, max_batch_tokens: int | None = None
) -> TextModel:
    """Reads a checkpoint with its tokenizer, as a model that takes texts.

    Args:
        source: A hub id or a folder.
        revision: A branch, tag or commit on the hub.
        dtype: A float type or its name; by default bfloat16 on a GPU from Ampere on, and otherwise float32.
        max_batch_tokens: The tokens that a device works on at a time, which bound the memory in use.

    Returns:
        The model. Its `tasks` tell which of its methods it can serve.
    """
    dtype = as_dtype(_default_dtype() if dtype is None else dtype)
    if max_batch_tokens is not None:
        max_batch_tokens = as_count("max_batch_tokens", max_batch_tokens)
    checkpoint = Checkpoint(source, revision)
    kind, family = find_family(checkpoint)
    is_causal = family.parse_checkpoint(checkpoint).block.causal
    settings = tokenizer_settings(checkpoint)
    with out_of_memory_advice("the weights do not fit, so choose a 16-bit dtype or a smaller model"):
        if is_causal and issubclass(kind, Decoder):
            return DecoderModel(kind, checkpoint, settings, dtype, max_batch_tokens)
        return EncoderModel(kind, checkpoint, settings, dtype, max_batch_tokens)


def tokenizer_settings(checkpoint: Checkpoint) -> TokenizerSettings:
    """What the checkpoint's files say about its tokenizer, and its family where they say nothing."""
    _, family = find_family(checkpoint)
    is_known_to_transformers = checkpoint.model_type == family.model_type
    usual_class = family.tokenizer if is_known_to_transformers else "TokenizersBackend"
    return TokenizerSettings(checkpoint, usual_class, overrules=family.overrules_tokenizer)


def _default_dtype() -> str:
    is_slow_in_bfloat16 = jax.local_devices()[0].platform == "cpu" or gpus.common().capability < gpus.AMPERE
    return "float32" if is_slow_in_bfloat16 else "bfloat16"
