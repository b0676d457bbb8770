"""Tokenises no more of a text than is needed, and ahead of its use."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tokenizers import Encoding, Tokenizer

# A chunk is large enough to keep every core busy inside the tokenizer, and small enough to start the device early.
_CHUNK_RECORDS, _CHUNK_CHARACTERS, _CHUNKS_AHEAD = 2048, 500_000, 3

# Cutting a text changes the tokens of its last word, and WordPiece makes up to 100 of a word.
_UNSETTLED_TOKENS, _CHARACTERS_A_TOKEN = 128, 8


def encode_starts(tokenizer: Tokenizer, texts: list[str], tokens: int) -> list[Encoding]:
    """Each text's first `tokens` tokens and at least one more, where it has them. The rest is mostly not read."""
    wanted = tokens + _UNSETTLED_TOKENS
    characters = wanted * _CHARACTERS_A_TOKEN
    encodings = tokenizer.encode_batch_fast([text[:characters] for text in texts], add_special_tokens=False)
    unsure: Iterable[int] = range(len(texts))
    while unsure := [i for i in unsure if len(texts[i]) > characters and len(encodings[i]) <= wanted]:
        characters *= 4
        longer = tokenizer.encode_batch_fast([texts[i][:characters] for i in unsure], add_special_tokens=False)
        for i, encoding in zip(unsure, longer, strict=True):
            encodings[i] = encoding
    return encodings


def encode_ahead(
    records: Iterable[Any], size: Callable[[Any], int], encode: Callable[[list[Any]], Iterable[Any]]
) -> Iterator[Any]:
    """What `encode` gives for each record, worked out a few chunks ahead on other threads.

    The tokenizer releases the GIL while it works. `records` is read on the calling thread.
    """
    pending: collections.deque[Future[Iterable[Any]]] = collections.deque()
    pool = ThreadPoolExecutor(2, "jax_ops-tokenizer")
    try:
        chunk, characters = [], 0
        for record in records:
            chunk.append(record)
            characters += size(record)
            if len(chunk) == _CHUNK_RECORDS or characters >= _CHUNK_CHARACTERS:
                pending.append(pool.submit(encode, chunk))
                chunk, characters = [], 0
                if len(pending) > _CHUNKS_AHEAD:
                    yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
        yield from encode(chunk)  # so a small call starts no thread
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
