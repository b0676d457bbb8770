"""Chooses the format, and reads records from plain text."""

import os
import re
from collections.abc import Iterator, Sequence

from jax_ops.cli.fields import Entry, InputError, Record, fold
from jax_ops.cli.json_records import read_json
from jax_ops.cli.lines import Lines
from jax_ops.cli.tables import DELIMITERS, read_table

FORMATS = ("text", "jsonl", "csv", "tsv", "parquet")

# An object, an array of objects, or an indented array of strings. A line of plain text may well start with "[".
_JSON = re.compile(r'\s*(\{|\[\s*\{\s*"|\[[ \t]*[\r\n]\s*")')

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
    """The records of `read_entries`, up to the first bad one, whose fault is raised."""
    for entry in read_entries(lines, fields, format=format, renamed=renamed, quotes=quotes):
        if isinstance(entry, InputError):
            raise entry
        yield entry


def read_entries(
    lines: Lines, fields: Sequence[str], *, format: str | None, renamed: bool, quotes: bool
) -> Iterator[Entry]:
    """`renamed` says that the user chose the fields, and so does not think of the input as plain text."""
    needs_fields, chosen = renamed or len(fields) > 1, format
    extension = os.path.splitext(lines.name.lower().removesuffix(".gz"))[1]
    if extension == ".parquet" and not chosen and not _JSON.match(lines.head):  # `--output-format jsonl` allows that
        raise ValueError(f"{lines.name}: does not start as Parquet does; --format names another format")
    format = format or _EXTENSIONS.get(extension)
    if format is None or (format == "text" and needs_fields and not chosen):
        format = "jsonl" if _JSON.match(lines.head) else "csv" if needs_fields else "text"
    if format == "jsonl":
        return read_json(lines, fields)
    if format != "text":
        return read_table(lines, fields, "\t" if format == "tsv" else ",", quotes)
    if needs_fields:
        raise ValueError(f"{lines.name}: plain text has no field {fields[0]!r}; use --format jsonl, csv or tsv")
    if not chosen:
        _warn_of_structure(lines, fields[0])
    return _read_text(lines)


def _warn_of_structure(lines: Lines, field: str) -> None:
    first = re.split("[\r\n]", lines.head, maxsplit=1)[0]
    if re.match(r'[\s\[]*[\[{]\s*"', lines.head):
        lines.warn(1, "looks like JSON, but is read as plain text; --format jsonl reads JSON")
    elif fold(field) in (fold(cell.strip('"')) for cell in re.split(f"[{DELIMITERS}]", first)):
        lines.warn(1, "looks like a header, but is read as plain text; --format csv or tsv reads a table")


def _read_text(lines: Lines) -> Iterator[Entry]:
    # A stray carriage return is part of its line, as it is for `wc -l`, unless the file has no other line ends.
    newline = "" if "\n" not in lines.head and "\r" in lines.head[:-1] else "\n"
    for number, line, fault in lines.numbered(newline):
        if fault or line:  # a file of just a byte-order mark has no line
            yield fault or Record(number, (line.rstrip("\r\n"),))
