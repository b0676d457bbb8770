"""Gives a decoder its task."""

import numpy as np

from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.engine.generation import Generator
from jax_ops.models.decoder import CachedDecoder, Decoder
from jax_ops.text.model import Fact, Tasks, TextModel
from jax_ops.text.tasks.generate import TextGenerator
from jax_ops.text.tokenize.chat import ChatTemplate
from jax_ops.text.tokenize.reading import read_tokenizer
from jax_ops.text.tokenize.settings import TokenizerSettings


class DecoderModel(TextModel):
    def __init__(
        self,
        family: type[Decoder],
        checkpoint: Checkpoint,
        settings: TokenizerSettings,
        dtype: np.dtype,
        max_batch_tokens: int | None,
    ) -> None:
        tokenizer = read_tokenizer(checkpoint, settings)
        self._chat = ChatTemplate(checkpoint, settings)
        self._module = family.from_pretrained(checkpoint, dtype=dtype)
        self._generator = Generator(CachedDecoder.of(self._module), max_batch_tokens)
        generate = TextGenerator(self._generator, tokenizer, self._chat)
        super().__init__(checkpoint, tokenizer, Tasks(generate=generate))

    def _facts(self) -> dict[str, Fact]:
        return {
            "dtype": self._module.dtype.name,
            "max_length": self._module.config.max_length,
            "max_batch_tokens": self._generator.budget,
            "chat_template": bool(self._chat.source),
        }
