"""Spells results as CSV or TSV, in which a spreadsheet neither runs a text nor takes it for a number or a date."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from jax_ops.cli.columns import Columns, ListOf, Row, Vector
from jax_ops.cli.json_output import spell_vector, to_json
from jax_ops.cli.lines import BYTE_ORDER_MARK

# A text that starts with an apostrophe gets another, so that a program can always take one off.
_FORMULA = re.compile(r"['\t\r\n]|[\s\0]*[-=+@－＝＋＠]")
_CONSTANT = re.compile(r"\s*(true|false|#n/a|#[\w/]+[!?])\s*", re.IGNORECASE)
_WORDS_IN_NUMBERS = re.compile(
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|(?<=\d)([et](?=[-+]?\d)|(st|nd|rd|th|z|\s*[ap]m?)\b)",
    re.IGNORECASE,
)
_DIGITS_AND_SIGNS = re.compile(r"\W*\d[\d\W]*")
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9][0-9]{0,10}")  # from 12 digits on, Excel shows and saves 1.23457E+11
_NEEDS_QUOTES = re.compile(r'[\s,;|"]')  # at whatever a spreadsheet may be set to split


def csv_lines(rows: Iterable[Row], columns: Columns, delimiter: str) -> Iterator[str]:
    """A vector takes a column for each dimension, a mapping one for each key, and a list of them a row for each."""
    listed = None
    for name, kind in columns.items():
        if isinstance(kind, ListOf) and isinstance(kind.member, dict):
            listed, columns = name, kind.member

    def line(cells: Iterable[object]) -> str:
        return delimiter.join(_spell(cell, delimiter) for cell in cells) + "\r\n"

    yield BYTE_ORDER_MARK + line(["id", *_header(columns)])  # without the mark, Excel does not read UTF-8
    for row in rows:
        parts = [row] if listed is None else row[listed]
        yield "".join(line([row["id"], *_cells(part, columns)]) for part in parts)


def _header(columns: Columns) -> Iterator[str]:
    for name, kind in columns.items():
        if isinstance(kind, Vector):
            yield from (f"{name}_{dimension}" for dimension in range(kind.size))
        elif isinstance(kind, dict):
            would_clash = any(key.casefold() in ("id", *columns) for key in kind)
            yield from (f"{name}_{key}" if would_clash else key for key in kind)
        else:
            yield name


def _cells(row: Row, columns: Columns) -> Iterator[object]:
    for name, kind in columns.items():
        if isinstance(kind, dict):
            yield from (row[name][key] for key in kind)
        else:
            yield row[name]


def _spell(value: object, delimiter: str) -> str:
    if isinstance(value, np.ndarray):
        return spell_vector(value, delimiter)
    if value is None:
        return ""
    if isinstance(value, int | float | np.number):
        return to_json(value)
    text = value if isinstance(value, str) else to_json(value)
    if _would_change(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _would_change(text: str) -> bool:
    if _SHOWN_AS_IT_IS.fullmatch(text) or text.startswith(("[", "{")):
        return False
    is_number_or_date = _DIGITS_AND_SIGNS.fullmatch(_WORDS_IN_NUMBERS.sub("", text))
    return bool(is_number_or_date or _FORMULA.match(text) or _CONSTANT.fullmatch(text))
