"""A long text, tokenised a piece at a time and with its offsets."""

import bisect

from tokenizers import Encoding

from jax_ops.engine.packing import as_ids

# The margins give the words at a piece's ends the tokens that they have in the whole.
PIECE_CHARACTERS, _MARGIN = 16_000, 1000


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
