"""From texts to the sequences of ids that an encoder reads.

The tokenizer only splits texts. Cutting them and adding the special tokens happens here, so that it is never
reconfigured, and calls with different limits can share it across threads.
"""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from tokenizers import Tokenizer

from jax_ops.text.answers import Windows
from jax_ops.text.encoding import Encoder, encode_ahead
from jax_ops.text.packing import Row
from jax_ops.text.template import Template

Pairs = Iterable[tuple[str, str]]


class RowMaker:
    """Each method warns once, after its last row, if it has cut any text."""

    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        self._encoder, self._template = Encoder(tokenizer), template

    def singles(self, texts: Iterable[str], limit: int) -> Iterator[Row]:
        room, cut = limit - self._template.size, 0
        for ids in encode_ahead(texts, len, lambda chunk: self._encoder.starts(chunk, room + 1)):
            if len(ids) > room:
                del ids[room:]
                cut += 1
            yield self._template.single(ids), limit
        _warn_of_truncation(cut, "text", limit)

    def pairs(self, pairs: Pairs, limit: int) -> Iterator[Row]:
        room, cut = limit - self._template.pair_size, 0

        def encode(chunk: list[tuple[str, str]]) -> Iterable[Any]:
            distinct = list({query for query, _ in chunk})
            # Past the room, lengths matter only for which of two long texts keeps the odd token.
            queries = dict(zip(distinct, self._encoder.starts(distinct, 16 * room), strict=True))
            needed = max([room, *map(len, queries.values())]) + 1
            passages = self._encoder.starts([passage for _, passage in chunk], needed)
            return zip((queries[query] for query, _ in chunk), passages, strict=True)

        for query, passage in encode_ahead(pairs, _characters, encode):
            first, second = _share_room(len(query), len(passage), room)
            cut += len(query) + len(passage) > room
            yield self._template.pair(query[:first], passage[:second])
        _warn_of_truncation(cut, "pair", limit)

    def windows(self, pairs: Pairs, windows: Windows) -> Iterator[Row]:
        room, cut = windows.question_room, 0

        def encode(chunk: list[tuple[str, str]]) -> Iterable[Any]:
            questions, contexts = [pair[0] for pair in chunk], [pair[1] for pair in chunk]
            with_offsets = self._encoder.with_offsets(contexts)
            return zip(self._encoder.starts(questions, room + 1), contexts, with_offsets, strict=True)

        for question, context, encoding in encode_ahead(pairs, _characters, encode):
            cut += len(question) > room
            yield from windows.rows(question[:room], context, encoding)
        _warn_of_truncation(cut, "question", room)


def _characters(pair: tuple[str, str]) -> int:
    return len(pair[0]) + len(pair[1])


def _share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each of two texts keeps when the longer one is cut first."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _warn_of_truncation(count: int, what: str, limit: int) -> None:
    if count:
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        own = itertools.takewhile(lambda frame: frame.f_globals.get("__package__") == __package__, frames)
        message = f"{count} {what}{' was' if count == 1 else 's were'} truncated to {limit} tokens"
        warnings.warn(message, stacklevel=sum(1 for _ in own) + 1)  # at the line of the user's call
