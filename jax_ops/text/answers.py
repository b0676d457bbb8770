"""Extractive question answering: windows over a context, and the best span among them as text."""

import bisect
import collections
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from jax_ops.engine.packing import Ids, Row, as_ids
from jax_ops.text.results import Answer
from jax_ops.text.tokenize.template import Template

WINDOW = 384
_OVERLAP = 128

# A context is tokenised a piece at a time. The margins give the words at a piece's ends the tokens that they have in
# the whole.
PIECE_CHARACTERS, _MARGIN = 16_000, 1000

# Thai, Lao, Tibetan, Myanmar, Khmer, and the Chinese and Japanese scripts with their punctuation. What a tokenizer
# takes for a word there may be the whole text.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\ua4cf\uf900-\ufaff\ufe30-\ufe4f\uff00-\uff9f\U00020000-\U0003ffff]"
)


def piece_text(context: str, start: int) -> str:
    """What to tokenise for the piece that begins at the character `start`."""
    return context[max(0, start - _MARGIN) : start + PIECE_CHARACTERS + _MARGIN]


class Piece:
    """The tokens that start among the characters of one piece, given the encoding of its `piece_text`."""

    def __init__(self, context: str, start: int, encoding: Encoding) -> None:
        self._encoding: Any = encoding  # without special tokens, none of its look-ups gives None
        self._origin = max(0, start - _MARGIN)

        def tokens_before(character: int) -> int:
            if character >= len(context):
                return len(encoding)
            return bisect.bisect_left(range(len(encoding)), character, key=lambda token: self._span(token)[0])

        self._first = tokens_before(start)
        self.ids = as_ids(encoding.ids[self._first : tokens_before(start + PIECE_CHARACTERS)])

    def token_and_word(self, index: int) -> tuple[range, range]:
        """The characters of a token in the context, and those of its word."""
        token = self._first + index
        start, end = self._encoding.word_to_chars(self._encoding.token_to_word(token))
        return range(*self._span(token)), range(self._origin + start, self._origin + end)

    def _span(self, token: int) -> tuple[int, int]:
        start, end = self._encoding.token_to_chars(token)
        return self._origin + start, self._origin + end


class _Window(NamedTuple):
    context: str
    pieces: Sequence[Piece]
    skipped: int  # the tokens of those pieces that come before the window
    is_last: bool

    def answer(self, first: int, last: int, score: float) -> Answer:
        if not any(piece.ids for piece in self.pieces):
            return Answer("", 0, 0, 0.0)
        (first_token, first_word), (last_token, last_word) = self._locate(first), self._locate(last)
        start, end = first_token.start, last_token.stop
        while start > first_word.start and _is_inside_a_word(self.context, start):
            start -= 1
        while end < last_word.stop and _is_inside_a_word(self.context, end):
            end += 1
        text = self.context[start:end].lstrip()  # some tokenizers count the space before a word as part of it
        return Answer(text, end - len(text), end, score)

    def _locate(self, index: int) -> tuple[range, range]:
        index += self.skipped
        for piece in self.pieces[:-1]:
            if index < len(piece.ids):
                return piece.token_and_word(index)
            index -= len(piece.ids)
        return self.pieces[-1].token_and_word(index)


def _is_inside_a_word(context: str, place: int) -> bool:
    """Given that the tokenizer says so. A mark stays with its letter in any script."""
    around = context[place - 1 : place + 1]
    return not _UNSPACED.search(around) or unicodedata.category(around[-1]).startswith("M")


class Windows:
    """Cuts contexts into overlapping windows, and remembers those until their spans come back."""

    def __init__(self, template: Template, length: int) -> None:
        self._template, self._room = template, length - template.pair_size
        self._overlap = min(_OVERLAP, length // 3, self._room - 2)
        self.question_room = max(1, (self._room - self._overlap) // 2)  # so that each window moves on by as much
        self._waiting: collections.deque[_Window] = collections.deque()

    def rows(self, question: Ids, context: str, pieces: Iterable[Piece]) -> Iterator[Row]:
        width = self._room - len(question)
        ids, skipped = as_ids([]), 0
        held: list[Piece] = []
        for piece in pieces:
            ids += piece.ids
            held.append(piece)
            while len(ids) > width:
                self._waiting.append(_Window(context, tuple(held), skipped, is_last=False))
                yield self._template.pair(question, ids[:width])
                del ids[: width - self._overlap]
                skipped += width - self._overlap
                while len(held[0].ids) <= skipped:
                    skipped -= len(held.pop(0).ids)
        self._waiting.append(_Window(context, held, skipped, is_last=True))
        yield self._template.pair(question, ids)

    def answers(self, blocks: Iterable[np.ndarray]) -> Iterator[Answer]:
        """From the (first token, last token, score) of each window, in the order of `rows`."""
        best: Answer | None = None
        for first, last, score in itertools.chain.from_iterable(block.tolist() for block in blocks):
            window = self._waiting.popleft()
            if best is None or score > best.score:
                best = window.answer(int(first), int(last), score)
            if window.is_last:
                yield best
                best = None
