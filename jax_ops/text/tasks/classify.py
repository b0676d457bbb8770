"""A label for each text."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.models.transformer import Transformer
from jax_ops.ops.ragged.batch import Ragged
from jax_ops.text.inputs import Texts, as_texts
from jax_ops.text.results import Classification
from jax_ops.text.tasks.pipeline import Pipeline


@dataclasses.dataclass(frozen=True)
class Logits:
    """The head: `[B, classes]`."""

    def __call__(self, model: Transformer, hidden: Ragged, seconds: jax.Array) -> jax.Array:
        return model.classify(hidden)


class Classifier:
    def __init__(self, pipeline: Pipeline, labels: Sequence[str], multi_label: bool) -> None:
        """With `multi_label`, each label has a probability of its own, and they need not add up to 1."""
        self._pipeline, self._labels, self._multi_label = pipeline, labels, multi_label

    def __call__(self, texts: Texts, max_length: int | None) -> Classification | list[Classification]:
        texts, lone = as_texts("texts", texts)
        results = list(self._run([texts], max_length))
        return results[0] if lone else results

    def stream(self, records: Texts, max_length: int | None = None) -> Iterator[Classification]:
        texts, _ = as_texts("texts", records)
        run = functools.partial(self._run, max_length=max_length)
        return answer_promptly(texts, run, on_thread=may_stall(records))

    def _run(self, texts: Bursts[str], max_length: int | None) -> Iterator[Classification]:
        pipeline = self._pipeline
        limit = pipeline.text_limit(max_length)
        rows = pipeline.rows.singles(texts, limit, pipeline.defaults.classifier_prefix)
        blocks = pipeline.runner.run(Logits(), rows, limit)
        return itertools.chain.from_iterable(map(self._classifications, blocks))

    def _classifications(self, block: NDArray[np.float32]) -> Iterator[Classification]:
        logits = block.astype(np.float64)
        if self._multi_label:
            log_totals = np.logaddexp(0, logits)
        else:
            log_totals = np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for best, probabilities in zip(logits.argmax(1), np.exp(logits - log_totals).tolist(), strict=True):
            yield Classification(self._labels[best], dict(zip(self._labels, probabilities, strict=True)))
