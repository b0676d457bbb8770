"""The tokenizer that `load` would give a checkpoint, which needs no weights."""

from jax_ops.text.assembly import tokenizer_settings
from jax_ops.text.tokenize.reading import read_tokenizer


def tokenizer_of(checkpoint):
    return read_tokenizer(checkpoint, tokenizer_settings(checkpoint))
