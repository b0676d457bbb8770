"""Checks what callers pass as texts."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jax_ops.engine.requests import RecordError

Texts = str | Iterable[str]
Pair = tuple[str, str]

TEXT_AND_PAIR = ("texts", "text_pair")


def check_text(name: str, index: int, text: object) -> str:
    if not isinstance(text, str):
        raise RecordError(name, index, f"must be a string, got {type(text).__name__}: {text!r:.40}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RecordError(name, index, f"has a lone surrogate at character {error.start}") from None
    return text


def as_records(name: str, value: object) -> tuple[Iterable[object], bool]:
    """The members, unchecked, and whether `value` was a lone string."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, str):
        return [value], True
    if getattr(value, "ndim", 1) != 1:
        raise TypeError(f"{name} must be one column of strings, got shape {getattr(value, 'shape', None)}")
    # Iterating over these would give numbers, keys or an arbitrary order.
    if isinstance(value, bytes | bytearray | Mapping | set | frozenset) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a string or a sequence of strings, got {type(value).__name__}")
    return value, False


def as_texts(name: str, value: Texts) -> tuple[Iterable[str], bool]:
    """The texts, and whether there was a lone one. A collection is checked at once, and an iterator as it is read."""
    if isinstance(value, str):
        return [check_text(name, 0, value)], True
    records, lone = as_records(name, value)
    texts = (check_text(name, index, text) for index, text in enumerate(records))
    return list(texts) if _is_collection(records) else texts, lone


def as_pairs(names: tuple[str, str], firsts: Texts, seconds: Texts) -> tuple[Iterable[Pair], bool]:
    """Two sequences of equal length side by side. A lone string goes with every member of the other."""
    firsts, lone_first = as_texts(names[0], firsts)
    seconds, lone_second = as_texts(names[1], seconds)
    if lone_first or lone_second:
        pairs = ((a, b) for a in firsts for b in seconds)
        return pairs, lone_first and lone_second
    if isinstance(firsts, list) and isinstance(seconds, list) and len(firsts) != len(seconds):
        raise ValueError(f"{names[0]} and {names[1]} must be equally many, got {len(firsts)} and {len(seconds)}")
    return _side_by_side(names, firsts, seconds), False


def _side_by_side(names: tuple[str, str], firsts: Iterable[str], seconds: Iterable[str]) -> Iterator[Pair]:
    for index, (first, second) in enumerate(itertools.zip_longest(firsts, seconds)):
        if first is None or second is None:
            ended = names[0] if first is None else names[1]
            raise ValueError(f"{names[0]} and {names[1]} must be equally many, but {ended} end after {index}")
        yield first, second


def as_texts_or_pairs(texts: Texts, text_pair: Texts | None) -> tuple[Iterable[str | Pair], bool]:
    return as_texts("texts", texts) if text_pair is None else as_pairs(TEXT_AND_PAIR, texts, text_pair)


def check_pairs(names: tuple[str, str], records: Iterable[object]) -> Iterator[Pair]:
    return (_check_pair(names, index, record) for index, record in enumerate(records))


def check_texts_or_pairs(records: object) -> Iterable[str | Pair]:
    """A collection is checked at once, and an iterator as it is read."""
    members, _ = as_records("texts", records)
    checked = (
        _check_pair(TEXT_AND_PAIR, index, each) if isinstance(each, tuple | list) else check_text("texts", index, each)
        for index, each in enumerate(members)
    )
    return list(checked) if _is_collection(members) else checked


def _check_pair(names: tuple[str, str], index: int, record: object) -> Pair:
    if not isinstance(record, tuple | list) or len(record) != 2:
        raise RecordError("records", index, f"must be a pair of strings, got {record!r:.40}")
    return check_text(names[0], index, record[0]), check_text(names[1], index, record[1])


def _is_collection(records: Iterable[object]) -> bool:
    return isinstance(records, list | tuple) or hasattr(records, "ndim")
