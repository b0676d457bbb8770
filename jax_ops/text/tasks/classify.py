"""A label for each text, or for each pair of texts."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.models.transformer import Transformer
from jax_ops.ops.ragged.batch import Ragged
from jax_ops.text.head import Encoded, Head
from jax_ops.text.inputs import Pair, Texts, as_texts_or_pairs, check_texts_or_pairs
from jax_ops.text.results import Classification
from jax_ops.text.tasks.pipeline import Pipeline


@dataclasses.dataclass(frozen=True)
class Logits(Head):
    """`[B, classes]`.

    Attributes:
        pad_id: For a classifier that reads the last token. As in transformers, that is the last one with another id
            than this, or else the first. It matters where the tokenizer ends a text with an id that also pads.
    """

    pad_id: int | None = None

    def lone_tokens(self, model: Transformer, ids: Ragged) -> jax.Array | int | None:
        pooling = model.config.heads.pooling
        if pooling != "last":
            return None if pooling == "mean" else 0
        if self.pad_id is None:
            return ids.lengths - 1
        places = jnp.where(ids.values != self.pad_id, ids.position_ids, 0)
        return jax.ops.segment_max(places, ids.segment_ids, len(ids.lengths), indices_are_sorted=True).clip(0)

    def __call__(self, encoded: Encoded) -> jax.Array:
        return encoded.model.classify(encoded.hidden)


class Classifier:
    def __init__(self, pipeline: Pipeline, head: Logits, labels: Sequence[str], multi_label: bool) -> None:
        """With `multi_label`, each label has a probability of its own, and they need not add up to 1."""
        self._pipeline, self._head, self._labels, self._multi_label = pipeline, head, labels, multi_label

    def __call__(
        self, texts: Texts, text_pair: Texts | None, max_length: int | None
    ) -> Classification | list[Classification]:
        records, lone = as_texts_or_pairs(texts, text_pair)
        results = list(self._run([records], max_length))
        return results[0] if lone else results

    def stream(self, records: Iterable[str | Sequence[str]], max_length: int | None = None) -> Iterator[Classification]:
        run = functools.partial(self._run, max_length=max_length)
        return answer_promptly(check_texts_or_pairs(records), run, on_thread=may_stall(records))

    def warm_up(self) -> None:
        self._pipeline.runner.warm_up(self._head, self._pipeline.text_limit(None))

    def _run(self, records: Bursts[str | Pair], max_length: int | None) -> Iterator[Classification]:
        pipeline = self._pipeline
        limit = pipeline.text_limit(max_length)
        rows = pipeline.classifier_rows.pairs(records, limit, pipeline.defaults.classifier_prefix)
        blocks = pipeline.runner.run(self._head, rows, limit)
        return itertools.chain.from_iterable(map(self._classifications, blocks))

    def _classifications(self, block: NDArray[np.float32]) -> Iterator[Classification]:
        logits = block.astype(np.float64)
        if self._multi_label:
            log_totals = np.logaddexp(0, logits)
        else:
            log_totals = np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for best, probabilities in zip(logits.argmax(1), np.exp(logits - log_totals).tolist(), strict=True):
            yield Classification(self._labels[best], dict(zip(self._labels, probabilities, strict=True)))
