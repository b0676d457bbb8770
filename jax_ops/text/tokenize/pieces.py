"""A long text, tokenised a piece at a time and with its offsets, and read in overlapping windows."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenizers import Encoding

from jax_ops.engine.packing import Ids, as_ids

# The margins give the words at a piece's ends the tokens that they have in the whole.
PIECE_CHARACTERS, _MARGIN = 16_000, 1000
_MOST_OVERLAP = 128


def piece_text(context: str, start: int) -> str:
    """What to tokenise for the piece that begins at the character `start`."""
    return context[max(0, start - _MARGIN) : start + PIECE_CHARACTERS + _MARGIN]


class Piece:
    """The tokens that start among the characters of one piece, given the encoding of its `piece_text`."""

    def __init__(self, context: str, start: int, encoding: Encoding) -> None:
        self._encoding = encoding
        self._origin = max(0, start - _MARGIN)

        def tokens_before(character: int) -> int:
            if character >= len(context):
                return len(encoding)
            return bisect.bisect_left(range(len(encoding)), character, key=lambda token: self._span(token).start)

        self._first = tokens_before(start)
        self.ids = as_ids(encoding.ids[self._first : tokens_before(start + PIECE_CHARACTERS)])

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Where each token starts and ends in the context."""
        offsets = self._encoding.offsets[self._first : self._first + len(self.ids)]
        return [(self._origin + start, self._origin + end) for start, end in offsets]

    def token_and_word(self, index: int) -> tuple[range, range]:
        """The characters of a token in the context, and those of its word."""
        token = self._first + index
        word = self._encoding.token_to_word(token)
        assert word is not None  # only special tokens have none
        return self._span(token), self._in_context(self._encoding.word_to_chars(word))

    def _span(self, token: int) -> range:
        return self._in_context(self._encoding.token_to_chars(token))

    def _in_context(self, characters: tuple[int, int] | None) -> range:
        assert characters is not None
        start, end = characters
        return range(self._origin + start, self._origin + end)


class Window(NamedTuple):
    text: str  # the whole
    ids: Ids
    pieces: Sequence[Piece]
    skipped: int  # the tokens of those pieces that come before the window
    is_last: bool

    def spans(self) -> Iterator[tuple[int, int]]:
        spans = itertools.chain.from_iterable(piece.spans for piece in self.pieces)
        return itertools.islice(spans, self.skipped, self.skipped + len(self.ids))

    def token_and_word(self, index: int) -> tuple[range, range]:
        index += self.skipped
        for piece in self.pieces[:-1]:
            if index < len(piece.ids):
                return piece.token_and_word(index)
            index -= len(piece.ids)
        return self.pieces[-1].token_and_word(index)


def overlap_of(length: int) -> int:
    """The tokens that neighbouring windows share, if a sequence has `length` of them."""
    return min(_MOST_OVERLAP, length // 3)


def windows(text: str, pieces: Iterable[Piece], width: int, overlap: int) -> Iterator[Window]:
    """All but the last have `width` tokens. There is one even for an empty text."""
    ids, skipped = as_ids([]), 0
    held: list[Piece] = []
    for piece in pieces:
        ids += piece.ids
        held.append(piece)
        while len(ids) > width:
            yield Window(text, ids[:width], tuple(held), skipped, is_last=False)
            del ids[: width - overlap]
            skipped += width - overlap
            while len(held[0].ids) <= skipped:
                skipped -= len(held.pop(0).ids)
    yield Window(text, ids, held, skipped, is_last=True)
