"""Tokenises no more of a text than is needed, and ahead of its use."""

import array
import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tokenizers import Encoding, Tokenizer

from jax_ops.engine.packing import Ids, as_ids
from jax_ops.text.tokenize.word_piece import WordPiece

_Record = TypeVar("_Record")
_Encoded = TypeVar("_Encoded")

# A chunk is large enough to keep every core busy inside the tokenizer, and small enough to start the device early.
_CHUNK_RECORDS, _CHUNK_CHARACTERS, _CHUNKS_AHEAD = 2048, 500_000, 6

# Cutting a text changes the tokens of its last word, and WordPiece makes up to 100 of a word.
_UNSETTLED_TOKENS, _CHARACTERS_A_TOKEN = 128, 8


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._word_piece = WordPiece(tokenizer) if WordPiece.fits(tokenizer) else None

    def starts(self, texts: list[str], tokens: int) -> list[Ids]:
        """The first `tokens` ids of each text, without special ones. The rest of it is mostly not read."""
        quick = self._word_piece.encode(texts, tokens) if self._word_piece else [None] * len(texts)
        left = [text for text, ids in zip(texts, quick, strict=True) if ids is None]
        others = iter(encode_starts(self._tokenizer, left, tokens))
        return [as_ids(next(others).ids[:tokens]) if ids is None else array.array("i", ids) for ids in quick]

    def with_offsets(self, texts: list[str]) -> list[Encoding]:
        return self._tokenizer.encode_batch(texts, add_special_tokens=False)


def encode_starts(tokenizer: Tokenizer, texts: list[str], tokens: int) -> list[Encoding]:
    """Of each text, enough that its first `tokens` ids are those of the whole."""
    encodings: dict[int, Encoding] = {}
    unsure, wanted = list(range(len(texts))), tokens + _UNSETTLED_TOKENS
    characters = wanted * _CHARACTERS_A_TOKEN
    while unsure:
        cut = [texts[i][:characters] for i in unsure]
        for i, encoding in zip(unsure, tokenizer.encode_batch_fast(cut, add_special_tokens=False), strict=True):
            encodings[i] = encoding
        unsure = [i for i in unsure if len(texts[i]) > characters and len(encodings[i]) < wanted]
        characters *= 4
    return [encodings[i] for i in range(len(texts))]


def encode_ahead(
    records: Iterable[_Record], size: Callable[[_Record], int], encode: Callable[[list[_Record]], Iterable[_Encoded]]
) -> Iterator[_Encoded]:
    """What `encode` gives for each record, worked out a few chunks ahead on other threads.

    Both tokenizers release the GIL while they work. `records` is read on the calling thread.
    """
    records = iter(records)
    chunk, is_full = _next_chunk(records, size)
    if is_full:  # so a small call makes no pool
        pending: collections.deque[Future[Iterable[_Encoded]]] = collections.deque()
        pool = ThreadPoolExecutor(_CHUNKS_AHEAD, "jax_ops-tokenizer")
        try:
            while is_full:
                pending.append(pool.submit(encode, chunk))
                if len(pending) > _CHUNKS_AHEAD:
                    yield from pending.popleft().result()
                chunk, is_full = _next_chunk(records, size)
            while pending:
                yield from pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    yield from encode(chunk)


def _next_chunk(records: Iterator[_Record], size: Callable[[_Record], int]) -> tuple[list[_Record], bool]:
    """And whether it is full, so that more may follow."""
    chunk, characters = [], 0
    for record in records:
        chunk.append(record)
        characters += size(record)
        if len(chunk) == _CHUNK_RECORDS or characters >= _CHUNK_CHARACTERS:
            return chunk, True
    return chunk, False
