"""Reads records from plain text and JSON Lines, and chooses the format."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jax_ops.cli.fields import NO_ID, Record, find, fold, missing
from jax_ops.cli.lines import Lines
from jax_ops.cli.tables import DELIMITERS, read_table

FORMATS = ("text", "jsonl", "csv", "tsv")
MAX_ID_DEPTH = 32

_EXTENSIONS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}


def read_records(
    lines: Lines, fields: Sequence[str], *, format: str | None = None, renamed: bool = False, quotes: bool = True
) -> Iterator[Record]:
    """`renamed` says that the user chose the fields, and so does not think of the input as plain text."""
    needs_fields, chosen = renamed or len(fields) > 1, format
    format = format or _EXTENSIONS.get(os.path.splitext(lines.name)[1].lower())
    if format is None or (format == "text" and needs_fields and not chosen):
        format = "jsonl" if lines.head.lstrip().startswith("{") else "csv" if needs_fields else "text"
    if format == "jsonl":
        return _read_json_lines(lines, fields)
    if format != "text":
        return read_table(lines, fields, "\t" if format == "tsv" else ",", quotes)
    if needs_fields:
        raise ValueError(f"{lines.name}: plain text has no field {fields[0]!r}; use --format jsonl, csv or tsv")
    if not chosen:
        _warn_of_structure(lines, fields[0])
    return _read_text(lines)


def _warn_of_structure(lines: Lines, field: str) -> None:
    first = re.split("[\r\n]", lines.head, maxsplit=1)[0]
    if re.match(r'\[?\s*\{\s*"', first):
        lines.warn(1, "looks like JSON, but is read as plain text; --format jsonl reads JSON Lines")
    elif fold(field) in (fold(cell.strip('"')) for cell in re.split(f"[{DELIMITERS}]", first)):
        lines.warn(1, "looks like a header, but is read as plain text; --format csv or tsv reads a table")


def _read_text(lines: Lines) -> Iterator[Record]:
    # A stray carriage return is part of its line, as it is for `wc -l`, unless the file has no other line ends.
    newline = "" if "\n" not in lines.head and "\r" in lines.head[:-1] else "\n"
    for number, line in lines.numbered(newline):
        if line:  # a file of just a byte-order mark has no line
            yield Record(number, (line.rstrip("\r\n"),))


def _read_json_lines(lines: Lines, fields: Sequence[str]) -> Iterator[Record]:
    wanted = {*fields, "id"}

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            for field in wanted & content.keys():
                find(field, [name for name, _ in pairs])
        return content

    decode = json.JSONDecoder(object_pairs_hook=as_dict).decode
    for number, line in lines.numbered():
        if line := line.strip():
            try:
                record = _json_record(number, decode(line), fields)
            except json.JSONDecodeError as error:
                hint = "JSON Lines has one object on each line, and --format text reads plain lines"
                raise lines.error(number, f"is not JSON: {error.msg}, at column {error.colno}; {hint}") from None
            except RecursionError:
                raise lines.error(number, "the JSON is nested too deeply") from None
            except ValueError as error:
                raise lines.error(number, str(error)) from None
            yield record


def _json_record(number: int, content: Any, fields: Sequence[str]) -> Record:
    if not isinstance(content, dict):
        raise ValueError(f"holds {_kind(content)}, but JSON Lines has one object on each line")
    names, stored, values = list(content), list(content.values()), []
    for field in fields:
        if (place := find(field, names)) is None:
            raise ValueError(missing(field, names))
        value = stored[place]
        is_chat = isinstance(value, list) and value and all(isinstance(message, dict) for message in value)
        if not isinstance(value, str) and not is_chat:  # whether the task takes a chat is for the model to say
            raise ValueError(f"the field {field!r} must be a string, but is {_kind(value)}")
        values.append(value)
    place = find("id", names)
    return Record(number, tuple(values), NO_ID if place is None else _checked_id(stored[place]))


def _checked_id(value: Any, depth: int = 0) -> Any:
    """An id is written out again, so it must be JSON that any reader takes."""
    if depth > MAX_ID_DEPTH:
        raise RecursionError
    if isinstance(value, float) and not abs(value) < float("inf"):
        raise ValueError(f"the id holds {value}, which JSON does not allow")
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            _checked_id(member, depth + 1)
    return value


def _kind(value: Any) -> str:
    kinds = {str: "a string", list: "an array", dict: "an object", int: "a number"}
    return kinds.get(type(value)) or json.dumps(value)
