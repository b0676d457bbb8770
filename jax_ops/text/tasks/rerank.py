"""How well each passage fits its query."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.text.inputs import Pair, Texts, as_pairs, check_pairs
from jax_ops.text.tasks.classify import Logits
from jax_ops.text.tasks.pipeline import Pipeline

_ARGUMENTS = ("query", "passages")


class Reranker:
    def __init__(self, pipeline: Pipeline, head: Logits) -> None:
        """The head has one class."""
        self._pipeline, self._head = pipeline, head

    def __call__(self, query: Texts, passages: Texts, max_length: int | None) -> np.float32 | NDArray[np.float32]:
        pairs, lone = as_pairs(_ARGUMENTS, query, passages)
        logits = np.fromiter(self._run([pairs], max_length), np.float32)
        return logits[0] if lone else logits

    def stream(self, records: Iterable[Sequence[str]], max_length: int | None = None) -> Iterator[np.float32]:
        run = functools.partial(self._run, max_length=max_length)
        return answer_promptly(check_pairs(_ARGUMENTS, records), run, on_thread=may_stall(records))

    def warm_up(self) -> None:
        self._pipeline.runner.warm_up(self._head, self._pipeline.pair_limit(None))

    def _run(self, pairs: Bursts[Pair], max_length: int | None) -> Iterator[np.float32]:
        pipeline = self._pipeline
        limit = pipeline.pair_limit(max_length)
        rows = pipeline.classifier_rows.pairs(pairs, limit, pipeline.defaults.classifier_prefix)
        return itertools.chain.from_iterable(block[:, 0] for block in pipeline.runner.run(self._head, rows, limit))
