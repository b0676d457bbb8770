"""What the tasks of one encoder share."""

import dataclasses

from jax_ops.engine.requests import as_count
from jax_ops.text.defaults import Defaults
from jax_ops.text.runner import Runner
from jax_ops.text.tokenize.rows import RowMaker
from jax_ops.text.tokenize.template import Template


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The way from texts to a head's results: `rows` tokenises them, and `runner` runs the model."""

    name: str
    template: Template
    rows: RowMaker
    runner: Runner
    defaults: Defaults
    positions: int  # the most tokens that the model can read at once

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
