"""Reads records from JSON: an object on each line, an array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator, Sequence

from jax_ops.cli.fields import (
    TOO_DEEP,
    Absent,
    Entry,
    InputError,
    JsonValue,
    Record,
    checked_id,
    checked_value,
    find,
    kind_of,
    missing,
)
from jax_ops.cli.lines import TOO_LARGE, Lines, is_too_large

_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*[\r\n])")
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_CUT_TOKEN = len("\\ud83d\\ude00")


class _Repeating(dict[str, JsonValue]):
    """An object that has a name twice."""

    def __init__(self, pairs: list[tuple[str, JsonValue]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _as_object(pairs: list[tuple[str, JsonValue]]) -> dict[str, JsonValue]:
    content = dict(pairs)
    return content if len(content) == len(pairs) else _Repeating(pairs)


_DECODER = json.JSONDecoder(object_pairs_hook=_as_object)


def read_json(lines: Lines, fields: Sequence[str]) -> Iterator[Entry]:
    if _SPANS_LINES.match(lines.head):
        yield from _Document(lines).entries(fields)
        return
    for number, line, fault in lines.numbered():
        if fault or line.strip():
            yield fault or _read_line(lines, number, line, fields)
        else:
            lines.blank_rows += 1


def _read_line(lines: Lines, number: int, line: str, fields: Sequence[str]) -> Entry:
    try:
        return _as_record(number, _DECODER.decode(line.strip()), fields)
    except json.JSONDecodeError as error:
        hint = "JSON Lines has one object on each line, and --format text reads plain lines"
        return lines.error(number, f"is not JSON: {error.msg.removesuffix(' at')}, at column {error.colno}; {hint}")
    except RecursionError:
        return lines.error(number, TOO_DEEP)
    except ValueError as error:
        return lines.error(number, str(error))


class _Document:
    """JSON that does not go by lines. An array is read a member at a time, so it may be of any size.

    After a fault in the syntax, nothing tells where the next record starts.
    """

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._text, self._place, self._number = "", 0, 1

    def entries(self, fields: Sequence[str]) -> Iterator[Entry]:
        while self._peek():
            if not self._skip("["):
                yield self._entry(fields)
            elif not self._skip("]"):
                yield self._entry(fields)
                while self._skip(","):
                    yield self._entry(fields)
                if not self._skip("]"):
                    raise self._lines.error(self._number, "is not JSON: the array needs a ',' or a ']' here")

    def _entry(self, fields: Sequence[str]) -> Entry:
        self._peek()
        number = self._number
        content, end = self._value()
        if fault := self._pass(end):
            return fault
        if isinstance(content, str) and len(fields) == 1:
            return Record(number, (content,))
        try:
            return _as_record(number, content, fields)
        except ValueError as error:
            return self._lines.error(number, str(error))

    def _value(self) -> tuple[JsonValue, int]:
        """The next one, and where it ends."""
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                if is_too_large(self._text[self._place :]):
                    raise self._lines.error(self._number, TOO_LARGE) from None
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_CUT_TOKEN >= len(self._text)
                if not (is_cut and self._read_on()):
                    reason = f"is not JSON: {error.msg.removesuffix(' at')}"
                    fault = self._pass(error.pos + 1)  # which says more
                    raise fault or self._lines.error(self._number, reason) from None
            except RecursionError:
                raise self._lines.error(self._number, TOO_DEEP) from None
            except ValueError as error:  # a number with thousands of digits
                raise self._lines.error(self._number, str(error)) from None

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

    def _pass(self, end: int) -> InputError | None:
        """Moves on to `end`. Gives the first fault in the bytes up to there."""
        passed = self._text[self._place : end].split("\n")
        faults = [self._lines.fault(number, line) for number, line in enumerate(passed, self._number)]
        self._place, self._number = end, self._number + len(passed) - 1
        return next(filter(None, faults), None)

    def _read_on(self) -> bool:
        if (block := next(self._lines.blocks, None)) is None:
            return False
        self._text, self._place = self._text[self._place :] + block, 0
        return True


def _as_record(number: int, content: JsonValue, fields: Sequence[str]) -> Record:
    if not isinstance(content, dict):
        raise ValueError(f"holds {kind_of(content)}, but a record is an object")
    pairs = content.pairs if isinstance(content, _Repeating) else content.items()
    names, stored = [name for name, _ in pairs], [value for _, value in pairs]
    values = []
    for field in fields:
        if (place := find(field, names)) is None:
            raise ValueError(missing(field, names))
        values.append(checked_value(field, stored[place]))
    place = find("id", names)
    return Record(number, tuple(values), Absent.ID if place is None else checked_id(stored[place]))
