"""How well each passage fits its query."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.models.transformer import Transformer
from jax_ops.ops.ragged.batch import Ragged
from jax_ops.text.inputs import Pair, Texts, as_pairs, check_pairs
from jax_ops.text.tasks.pipeline import Pipeline

_ARGUMENTS = ("query", "passages")


@dataclasses.dataclass(frozen=True)
class Relevance:
    """The head: `[B]`, the logit of a classifier with one class."""

    def __call__(self, model: Transformer, hidden: Ragged, seconds: jax.Array) -> jax.Array:
        return model.classify(hidden)[:, 0]


class Reranker:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __call__(self, query: Texts, passages: Texts, max_length: int | None) -> np.float32 | NDArray[np.float32]:
        pairs, lone = as_pairs(_ARGUMENTS, query, passages)
        logits = np.fromiter(self._run([pairs], max_length), np.float32)
        return logits[0] if lone else logits

    def stream(self, records: Iterable[Sequence[str]], max_length: int | None = None) -> Iterator[np.float32]:
        run = functools.partial(self._run, max_length=max_length)
        return answer_promptly(check_pairs(_ARGUMENTS, records), run, on_thread=may_stall(records))

    def _run(self, pairs: Bursts[Pair], max_length: int | None) -> Iterator[np.float32]:
        pipeline = self._pipeline
        limit = pipeline.pair_limit(max_length)
        rows = pipeline.rows.pairs(pairs, limit, pipeline.defaults.classifier_prefix)
        return itertools.chain.from_iterable(pipeline.runner.run(Relevance(), rows, limit))
