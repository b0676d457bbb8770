"""`jax_ops.load`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops._core import gpus
from jax_ops.checkpoint.reading import Checkpoint, Source, as_dtype
from jax_ops.engine.memory import out_of_memory_advice
from jax_ops.engine.requests import as_count
from jax_ops.models import Bert, bert_config
from jax_ops.models.decoder import DECODERS
from jax_ops.text.decoder import DecoderModel
from jax_ops.text.encoder import EncoderModel
from jax_ops.text.model import TextModel
from jax_ops.text.tokenize.settings import TokenizerSettings

_MODELS: dict[str, Callable[[Checkpoint, TokenizerSettings, np.dtype, int | None], TextModel]] = {
    **dict.fromkeys(bert_config.MODEL_TYPES, functools.partial(EncoderModel, Bert)),
    **{model_type: functools.partial(DecoderModel, family) for model_type, family in DECODERS.items()},
}

# The tokenizer class of a checkpoint that names none, and whether it also overrules one that is named.
_TOKENIZERS = {
    "bert": ("BertTokenizer", False),
    "distilbert": ("BertTokenizer", False),
    "electra": ("BertTokenizer", False),
    "roberta": ("RobertaTokenizer", False),
    "xlm-roberta": ("XLMRobertaTokenizer", False),
    "camembert": ("CamembertTokenizer", False),
    "mpnet": ("MPNetTokenizer", False),
    "modernbert": ("TokenizersBackend", True),
    "nomic_bert": ("BertTokenizer", False),
    "gte": ("XLMRobertaTokenizer", False),
    "new": ("TokenizersBackend", False),
    "gpt2": ("GPT2Tokenizer", False),
    "llama": ("TokenizersBackend", False),
    "bloom": ("TokenizersBackend", False),
    "qwen2": ("Qwen2Tokenizer", True),
    "qwen3": ("Qwen2Tokenizer", False),
    "mistral": ("TokenizersBackend", True),
    "gemma3_text": ("GemmaTokenizer", False),
}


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
    if checkpoint.model_type not in _MODELS:
        supported = ", ".join(sorted(_MODELS))
        raise checkpoint.error(f"the model type {checkpoint.model_type!r} is not supported, only {supported}")
    with out_of_memory_advice("the weights do not fit, so choose a 16-bit dtype or a smaller model"):
        return _MODELS[checkpoint.model_type](checkpoint, tokenizer_settings(checkpoint), dtype, max_batch_tokens)


def tokenizer_settings(checkpoint: Checkpoint) -> TokenizerSettings:
    """What the checkpoint's files say about its tokenizer, and its family where they say nothing."""
    usual_class, overrules = _TOKENIZERS[str(checkpoint.model_type)]
    return TokenizerSettings(checkpoint, usual_class, overrules=overrules)


def _default_dtype() -> DTypeLike:
    is_slow_in_bfloat16 = jax.local_devices()[0].platform == "cpu" or gpus.common().capability < gpus.AMPERE
    return jnp.float32 if is_slow_in_bfloat16 else jnp.bfloat16
