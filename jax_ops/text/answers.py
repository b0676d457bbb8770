"""Extractive question answering: windows over a context, and the best span among them as text."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tokenizers import Encoding

from jax_ops.text.encoding import Ids, as_ids
from jax_ops.text.packing import Row
from jax_ops.text.results import Answer
from jax_ops.text.template import Template

WINDOW = 384
_OVERLAP = 128


class Windows:
    """Cuts contexts into overlapping windows, and remembers them until their spans come back."""

    def __init__(self, template: Template, length: int) -> None:
        self._template, self._room = template, length - template.pair_size
        self._overlap = min(_OVERLAP, length // 3, self._room - 2)
        self.question_room = max(1, (self._room - self._overlap) // 2)  # so that each window moves on by as much
        self._waiting: collections.deque[tuple[str, Encoding, range]] = collections.deque()

    def rows(self, question: Ids, context: str, encoding: Encoding) -> Iterator[Row]:
        ids, width = as_ids(encoding.ids), self._room - len(question)
        starts = range(0, max(1, len(ids) - self._overlap), width - self._overlap)
        self._waiting.append((context, encoding, starts))
        return (self._template.pair(question, ids[start : start + width]) for start in starts)

    def answers(self, blocks: Iterable[np.ndarray]) -> Iterator[Answer]:
        """From the (first token, last token, score) of each window, in the order of `rows`."""
        spans = itertools.chain.from_iterable(block.tolist() for block in blocks)
        for span in spans:
            context, encoding, starts = self._waiting.popleft()
            windows = zip(starts, [span, *itertools.islice(spans, len(starts) - 1)], strict=True)
            start, (first, last, score) = max(windows, key=lambda window: window[1][2])
            if not len(encoding):
                yield Answer("", 0, 0, 0.0)
            else:
                yield _as_words(context, encoding, start + int(first), start + int(last), score)


def _as_words(context: str, encoding: Any, first: int, last: int, score: float) -> Answer:
    start = encoding.word_to_chars(encoding.token_to_word(first))[0]
    end = encoding.word_to_chars(encoding.token_to_word(last))[1]
    text = context[start:end].lstrip()  # some tokenizers count the space before a word as part of it
    return Answer(text, end - len(text), end, score)
