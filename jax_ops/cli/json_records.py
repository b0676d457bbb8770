"""Reads records from JSON: an object on each line, an array, or indented objects one after another."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import cast

from jax_ops.cli.fields import Absent, JsonValue, Record, Value, find, missing
from jax_ops.cli.lines import TOO_LARGE, Lines, is_too_large

MAX_ID_DEPTH = 32

_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_CUT_TOKEN = len("\\ud83d\\ude00")


def read_json(lines: Lines, fields: Sequence[str]) -> Iterator[Record]:
    wanted = {*fields, "id"}

    def as_dict(pairs: list[tuple[str, JsonValue]]) -> dict[str, JsonValue]:
        if len(content := dict(pairs)) < len(pairs):
            for field in wanted & content.keys():
                find(field, [name for name, _ in pairs])
        return content

    decoder = json.JSONDecoder(object_pairs_hook=as_dict)
    if _SPANS_LINES.match(lines.head):
        yield from _Document(lines, decoder).records(fields)
        return
    hint = "JSON Lines has one object on each line, and --format text reads plain lines"
    for number, line in lines.numbered():
        if not line.strip():
            lines.blank_rows += 1
            continue
        try:
            with _faults_at(lines, number):
                record = _as_record(number, decoder.decode(line.strip()), fields)
        except json.JSONDecodeError as error:
            raise lines.error(number, f"is not JSON: {error.msg}, at column {error.colno}; {hint}") from None
        yield record


@contextlib.contextmanager
def _faults_at(lines: Lines, number: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise lines.error(number, "the JSON is nested too deeply") from None
    except ValueError as error:
        raise lines.error(number, str(error)) from None


class _Document:
    """JSON that does not go by lines. An array is read a member at a time, so it may be of any size."""

    def __init__(self, lines: Lines, decoder: json.JSONDecoder) -> None:
        self._lines, self._decoder = lines, decoder
        self._text, self._place, self._number = "", 0, 1

    def records(self, fields: Sequence[str]) -> Iterator[Record]:
        while self._peek():
            if not self._skip("["):
                yield self._record(fields)
            elif not self._skip("]"):
                yield self._record(fields)
                while self._skip(","):
                    yield self._record(fields)
                if not self._skip("]"):
                    raise self._lines.error(self._number, "is not JSON: the array needs a ',' or a ']' here")

    def _record(self, fields: Sequence[str]) -> Record:
        self._peek()
        number, content = self._number, self._value()
        if isinstance(content, str) and len(fields) == 1:
            return Record(number, (content,))
        with _faults_at(self._lines, number):
            return _as_record(number, content, fields)

    def _value(self) -> JsonValue:
        while True:
            try:
                with _faults_at(self._lines, self._number):
                    content, end = self._decoder.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                if is_too_large(self._text[self._place :]):
                    raise self._lines.error(self._number, TOO_LARGE) from None
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_CUT_TOKEN >= len(self._text)
                if not (is_cut and self._read_on()):
                    self._pass(error.pos + 1)  # whose own errors say more
                    raise self._lines.error(self._number, f"is not JSON: {error.msg.removesuffix(' at')}") from None
            else:
                self._pass(end)
                return cast(JsonValue, content)

    def _peek(self) -> str:
        """The next character after any space, or nothing at the end."""
        while True:
            self._pass(_SPACE.match(self._text, self._place).end())  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._read_on():
                return self._text[self._place : self._place + 1]

    def _skip(self, character: str) -> bool:
        is_there = self._peek() == character
        if is_there:
            self._place += 1
        return is_there

    def _pass(self, end: int) -> None:
        *whole, rest = self._text[self._place : end].split("\n")
        for line in whole:
            self._lines.check(self._number, line)
            self._number += 1
        self._lines.check(self._number, rest)
        self._place = end

    def _read_on(self) -> bool:
        if (block := next(self._lines.blocks, None)) is None:
            return False
        self._text, self._place = self._text[self._place :] + block, 0
        return True


def _as_record(number: int, content: JsonValue, fields: Sequence[str]) -> Record:
    if not isinstance(content, dict):
        raise ValueError(f"holds {_kind(content)}, but a record is an object")
    names, stored = list(content), list(content.values())
    values = []
    for field in fields:
        if (place := find(field, names)) is None:
            raise ValueError(missing(field, names))
        values.append(_checked_value(field, stored[place]))
    place = find("id", names)
    return Record(number, tuple(values), Absent.ID if place is None else _checked_id(stored[place]))


def _checked_value(field: str, value: JsonValue) -> Value:
    """Whether the task takes a chat is for the model to say."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value:
        messages = [message for message in value if isinstance(message, dict)]
        if len(messages) == len(value):
            return messages
    raise ValueError(f"the field {field!r} must be a string, but is {_kind(value)}")


def _checked_id(value: JsonValue, depth: int = 0) -> JsonValue:
    """An id is written out again, so it must be JSON that any reader takes."""
    if depth > MAX_ID_DEPTH:
        raise RecursionError
    if isinstance(value, float) and not abs(value) < float("inf"):
        raise ValueError(f"the id holds {value}, which JSON does not allow")
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            _checked_id(member, depth + 1)
    return value


def _kind(value: JsonValue) -> str:
    kinds = {str: "a string", list: "an array", dict: "an object", int: "a number"}
    return kinds.get(type(value)) or json.dumps(value)
