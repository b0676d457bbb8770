"""What the tasks of one model share, but for generation."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.requests import as_count
from jax_ops.text.defaults import Defaults
from jax_ops.text.inputs import TEXT_AND_PAIR, Texts, as_pairs, as_texts
from jax_ops.text.runner import Runner
from jax_ops.text.tokenize.chat_rows import ChatRowMaker
from jax_ops.text.tokenize.rows import RowMaker
from jax_ops.text.tokenize.template import Template


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The way from texts to a head's results: `rows` tokenises them, and `runner` runs the model."""

    template: Template
    rows: RowMaker
    chat_rows: ChatRowMaker | None
    runner: Runner
    defaults: Defaults
    positions: int  # the most tokens that the model can read at once

    @property
    def classifier_rows(self) -> RowMaker | ChatRowMaker:
        return self.chat_rows if self.chat_rows and self.defaults.classifier_chats else self.rows

    def tokenize(
        self, texts: Texts, text_pair: Texts | None, max_length: int | None
    ) -> NDArray[np.int32] | list[NDArray[np.int32]]:
        if text_pair is None:
            texts, lone = as_texts("texts", texts)
            bursts = self.rows.singles([texts], self.text_limit(max_length))
        else:
            pairs, lone = as_pairs(TEXT_AND_PAIR, texts, text_pair)
            bursts = self.rows.pairs([pairs], self.pair_limit(max_length))
        results = [np.array(ids, np.int32) for rows in bursts for ids, _ in rows]
        return results[0] if lone else results

    def text_limit(self, max_length: int | None) -> int:
        """The caller's limit or the checkpoint's, which must leave room for a token of the text."""
        return self._limit(max_length, least=self.template.size + 1)

    def pair_limit(self, max_length: int | None) -> int:
        """The same, with room for a token of each text."""
        return self._limit(max_length, least=self.template.pair_size + 2)

    def _limit(self, max_length: int | None, least: int) -> int:
        limit = self.defaults.max_length if max_length is None else as_count("max_length", max_length)
        if not least <= limit <= self.positions:
            raise ValueError(f"max_length must lie between {least} and {self.positions}, got {limit}")
        return limit
