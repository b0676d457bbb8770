"""The entities of each text: a label for each token, and runs of words that agree."""

import collections
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from jax_ops.engine.feed import Bursts, answer_promptly, may_stall
from jax_ops.engine.packing import Row
from jax_ops.text.head import Encoded, Head
from jax_ops.text.inputs import Texts, as_texts
from jax_ops.text.results import Entity
from jax_ops.text.tasks.pipeline import Pipeline
from jax_ops.text.tokenize.pieces import Window, overlap_of, windows
from jax_ops.text.tokenize.rows import Question

_OUTSIDE = "O"  # the label of what is no entity


@dataclasses.dataclass(frozen=True)
class BestLabels(Head):
    """`[T, 2]`: the likeliest label of each token, and its probability."""

    per_token = True

    def __call__(self, encoded: Encoded) -> jax.Array:
        logits = encoded.model.token_logits(encoded.hidden).values
        return jnp.stack([logits.argmax(1).astype(jnp.float32), jax.nn.softmax(logits).max(1)], axis=1)


class _Token(NamedTuple):
    start: int
    end: int
    label: str
    probability: float
    starts_word: bool


class Tagger:
    def __init__(
        self, pipeline: Pipeline, labels: Sequence[str], tokenizer: Tokenizer, unknown: AddedToken | None
    ) -> None:
        self._pipeline, self._labels, self._tokenizer = pipeline, labels, tokenizer
        self._unknown_id = None if unknown is None else tokenizer.token_to_id(unknown.content)
        self._marks_subwords = bool(getattr(tokenizer.model, "continuing_subword_prefix", None))

    def __call__(self, texts: Texts, max_length: int | None) -> list[Entity] | list[list[Entity]]:
        texts, lone = as_texts("texts", texts)
        results = list(self._run([texts], max_length))
        return results[0] if lone else results

    def stream(self, records: Texts, max_length: int | None = None) -> Iterator[list[Entity]]:
        texts, _ = as_texts("texts", records)
        run = functools.partial(self._run, max_length=max_length)
        return answer_promptly(texts, run, on_thread=may_stall(records))

    def warm_up(self) -> None:
        self._pipeline.runner.warm_up(BestLabels(), self._pipeline.text_limit(None))

    def _run(self, texts: Bursts[str], max_length: int | None) -> Iterator[list[Entity]]:
        pipeline = self._pipeline
        limit = pipeline.text_limit(max_length)
        width = limit - pipeline.template.size
        overlap = min(overlap_of(limit), width - 1)
        waiting: collections.deque[Window] = collections.deque()

        def rows(whole_texts: Iterable[Question]) -> Iterator[Row]:
            for _, text, pieces in whole_texts:
                for window in windows(text, pieces, width, overlap):
                    waiting.append(window)
                    yield pipeline.template.single(window.ids), limit

        results = pipeline.runner.run(BestLabels(), map(rows, pipeline.rows.whole_texts(texts)), limit)
        return self._by_text((waiting.popleft(), result) for result in results)

    def _by_text(self, results: Iterable[tuple[Window, NDArray[np.float32]]]) -> Iterator[list[Entity]]:
        found: list[list[Entity]] = []  # in each window of a text
        for window, result in results:
            found.append(_entities(window.text, self._tokens(window, result)))
            if window.is_last:
                yield found[0] if len(found) == 1 else _without_overlaps(itertools.chain(*found))
                found = []

    def _tokens(self, window: Window, result: NDArray[np.float32]) -> Iterator[_Token]:
        labelled = result[self._pipeline.template.opening_size :].tolist()
        for token, (start, stop), (label, probability) in zip(window.ids, window.spans(), labelled, strict=False):
            starts_word = self._starts_word(window.text, token, start, stop)
            yield _Token(start, stop, self._labels[int(label)], probability, starts_word)

    def _starts_word(self, text: str, token: int, start: int, end: int) -> bool:
        """As transformers' pipeline tells: by the lack of a mark such as "##", or where none is used, by a space."""
        if token == self._unknown_id:
            return True
        if self._marks_subwords:
            return len(self._tokenizer.id_to_token(token) or "") == end - start
        return start == 0 or " " in text[start - 1 : start + 1]


def _entities(text: str, tokens: Iterable[_Token]) -> list[Entity]:
    """A word has the label of its first token."""
    entities = []
    for run in _runs(tokens):
        start, end, label = run[0].start, run[-1].end, run[0].label.split("-", 1)[-1]
        if label != _OUTSIDE or math.isnan(run[0].probability):  # an overflow must not pass for "no entities"
            scores = [run[0].probability, *(token.probability for token in run[1:] if token.starts_word)]
            entities.append(Entity(text[start:end], label, start, end, statistics.fmean(scores)))
    return entities


def _without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Of two that overlap, the longer stays, or else the likelier."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda rival: (rival.end - rival.start, rival.score))
        else:
            kept.append(entity)
    return kept


def _runs(tokens: Iterable[_Token]) -> Iterator[list[_Token]]:
    """A word starts a new run if it is of another kind than the one before, or if its label starts with "B-"."""
    run: list[_Token] = []
    for token in tokens:
        if run and token.starts_word and (token.label.startswith("B-") or _kind(token) != _kind(run[0])):
            yield run
            run = []
        run.append(token)
    if run:
        yield run


def _kind(token: _Token) -> str:
    return token.label[2:] if token.label.startswith(("B-", "I-")) else token.label
