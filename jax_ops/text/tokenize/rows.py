"""From texts to the sequences of ids that a model reads.

The tokenizer only splits texts. Cutting them and adding the special tokens happens here, so that it is never
reconfigured, and calls with different limits can share it across threads.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenizers import Tokenizer

from jax_ops.engine.feed import Bursts
from jax_ops.engine.packing import Ids, Row
from jax_ops.engine.requests import warn_caller
from jax_ops.text.inputs import Pair
from jax_ops.text.tokenize.pieces import PIECE_CHARACTERS, Piece, piece_text
from jax_ops.text.tokenize.starts import Encoder, encode_ahead
from jax_ops.text.tokenize.template import Template

_OFFSETS_COST = 8  # how much more memory a text takes when it is tokenised with its offsets


class Question(NamedTuple):
    ids: Ids
    context: str
    pieces: Iterable[Piece]  # of the context; to be read before the next question is


class _Part(NamedTuple):
    """One piece of the context of a question."""

    record: int
    question: str
    context: str
    start: int


class _TokenizedPart(NamedTuple):
    record: int
    question: Ids
    context: str
    piece: Piece


class RowMaker:
    """Each method tokenises a burst of records at a time, and warns once, at the end, if it has cut any."""

    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        self._encoder, self._template = Encoder(tokenizer), template

    def single(self, text: str, limit: int) -> Ids:
        """Without a warning."""
        [ids] = self._encoder.starts([text], limit - self._template.size)
        return self._template.single(ids)

    def singles(self, bursts: Bursts[str], limit: int, prefix: str = "") -> Bursts[Row]:
        room, cut = limit - self._template.size, 0

        def encode(chunk: list[str]) -> list[Ids]:
            return self._encoder.starts([prefix + text for text in chunk], room + 1)

        def rows(texts: Iterable[str]) -> Iterator[Row]:
            nonlocal cut
            for ids in encode_ahead(texts, len, encode):
                if len(ids) > room:
                    del ids[room:]
                    cut += 1
                yield self._template.single(ids), limit

        yield from map(rows, bursts)
        warn_of_truncation(cut, "text", limit)

    def pairs(self, bursts: Bursts[str | Pair], limit: int, prefix: str = "") -> Bursts[Row]:
        """A lone text may stand among the pairs."""
        template, cut = self._template, collections.Counter[str]()
        room, single_room = limit - template.pair_size, limit - template.size

        def encode(chunk: list[str | Pair]) -> "list[tuple[Ids, Ids | None]]":
            pairs = [record for record in chunk if isinstance(record, tuple)]
            if pairs and room < 2:
                raise ValueError(f"max_length must be at least {template.pair_size + 2} for a pair, got {limit}")
            texts = [prefix + record for record in chunk if isinstance(record, str)]
            singles = iter(self._encoder.starts(texts, single_room + 1) if texts else ())
            both = self._encode_pairs(pairs, room, prefix)
            return [(next(singles), None) if isinstance(record, str) else next(both) for record in chunk]

        def rows(records: Iterable[str | Pair]) -> Iterator[Row]:
            for query, passage in encode_ahead(records, characters, encode):
                if passage is None:
                    cut["text"] += len(query) > single_room
                    yield template.single(query[:single_room]), limit
                else:
                    first, second = _share_room(len(query), len(passage), room)
                    cut["pair"] += len(query) + len(passage) > room
                    yield template.pair(query[:first], passage[:second])

        yield from map(rows, bursts)
        warn_of_truncation(cut.total(), "pair" if cut["pair"] else "text", limit)

    def _encode_pairs(self, pairs: list[Pair], room: int, prefix: str) -> Iterator[tuple[Ids, Ids]]:
        distinct = list({query for query, _ in pairs})
        # Past the room, lengths matter only for which of two long texts keeps the odd token.
        encoded = self._encoder.starts([prefix + query for query in distinct], 16 * room)
        queries = dict(zip(distinct, encoded, strict=True))
        needed = max([room, *map(len, encoded)]) + 1
        passages = self._encoder.starts([passage for _, passage in pairs], needed)
        yield from zip((queries[query] for query, _ in pairs), passages, strict=True)

    def questions(self, bursts: Bursts[Pair], room: int) -> Bursts[Question]:
        """Each question is cut to `room` tokens, and its context is not cut."""
        cut = 0

        def size(part: _Part) -> int:
            return len(part.question) + _OFFSETS_COST * min(len(part.context), PIECE_CHARACTERS)

        def encode(chunk: list[_Part]) -> list[_TokenizedPart]:
            questions = self._encoder.starts([part.question for part in chunk], room + 1)
            encodings = self._encoder.with_offsets([piece_text(part.context, part.start) for part in chunk])
            return [
                _TokenizedPart(part.record, question, part.context, Piece(part.context, part.start, encoding))
                for part, question, encoding in zip(chunk, questions, encodings, strict=True)
            ]

        def questions(pairs: Iterable[Pair]) -> Iterator[Question]:
            nonlocal cut
            parts = encode_ahead(_parts(pairs), size, encode)
            by_record = itertools.groupby(parts, key=lambda part: (part.record, part.question, part.context))
            for (_, question, context), group in by_record:
                cut += len(question) > room
                yield Question(question[:room], context, (part.piece for part in group))

        yield from map(questions, bursts)
        warn_of_truncation(cut, "question", room)

    def whole_texts(self, bursts: Bursts[str]) -> Bursts[Question]:
        """As the contexts of empty questions."""
        return self.questions(((("", text) for text in texts) for texts in bursts), room=1)


def _parts(pairs: Iterable[Pair]) -> Iterator[_Part]:
    for record, (question, context) in enumerate(pairs):
        for start in range(0, max(1, len(context)), PIECE_CHARACTERS):
            yield _Part(record, question, context, start)


def characters(record: str | Pair) -> int:
    return len(record) if isinstance(record, str) else len(record[0]) + len(record[1])


def _share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each of two texts keeps when the longer one is cut first."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def warn_of_truncation(count: int, what: str, limit: int) -> None:
    if count:
        counted = f"1 {what} was" if count == 1 else f"{count} {what}s were"
        warn_caller(f"{counted} truncated to {limit} tokens")
