"""The command's input: a file or standard input, in any format, as records with their ids."""

import argparse
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from jax_ops.cli.extras import needing_pyarrow
from jax_ops.cli.fields import Entry, InputError, Record, fold
from jax_ops.cli.formats import Format
from jax_ops.cli.ids import Ids
from jax_ops.cli.lines import Lines
from jax_ops.cli.messages import say
from jax_ops.cli.output import feeds_back, is_same_file
from jax_ops.cli.records import read_entries
from jax_ops.cli.streams import Peeked, Unpacked
from jax_ops.cli.tasks import TASKS


class Source:
    """
    Attributes:
        is_named_file: Whether it can be read twice.
        is_file: Whether it never keeps its reader waiting.
    """

    def __init__(self, options: argparse.Namespace, output: BinaryIO, written: Format) -> None:
        self._options, self._output, self._written = options, output, written
        self._task, self._fields = TASKS[options.command], _fields(options)
        self._path = None if options.file in (None, "-") else options.file
        self._unit = "line"
        self.name = "standard input" if self._path is None else self._path
        self.is_named_file = os.path.isfile(self._path or "")
        is_redirected = self._path is None and os.path.isfile("/dev/stdin") and is_same_file("/dev/stdin", sys.stdin)
        self.is_file = self.is_named_file or is_redirected
        self.ids = Ids(self.name)

    def entries(self) -> Iterator[Entry]:
        """Each record, or what is wrong with it. A fault of the input as a whole is raised."""
        needs_ids = self._options.skip_bad or self._written.has_id_column
        with self._open() as file:
            self._check_apart_from_output(file)
            if file.isatty():
                say("reading from the terminal; Ctrl-D ends the input")
            for number, entry in enumerate(self._read(file), 1):
                yield self.ids.identify(entry, number) if needs_ids and isinstance(entry, Record) else entry

    def error(self, record: Record, reason: str) -> InputError:
        return InputError(self.name, record.line, reason, unit=self._unit)

    def _open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """Unbuffered. A buffer waits until it is full, and has a lock that a waiting thread would hold at exit."""
        if self._path is None:
            return contextlib.nullcontext(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))
        return open(self._path, "rb", buffering=0)

    def _check_apart_from_output(self, file: BinaryIO) -> None:
        path = self._options.output
        if path and os.path.isfile(path) and is_same_file(path, file):
            raise ValueError(f"{path}: this is the input, which the output would replace")
        if feeds_back(self._output, file):
            raise ValueError(f"{self.name}: the output goes there too, and would be read as input")

    def _read(self, file: BinaryIO) -> Iterator[Entry]:
        stream = Peeked(file)
        is_packed = stream.is_gzip
        if is_packed:
            stream = Peeked(Unpacked(stream, self.name))
        if not stream.is_parquet and self._options.format != "parquet":
            return self._read_lines(Lines(stream, self.name, self._options.encoding))
        if is_packed or not file.seekable():
            raise ValueError(f"{self.name}: Parquet is read from its end, so it cannot come through a pipe or gzip")
        return self._read_parquet(file)

    def _read_lines(self, lines: Lines) -> Iterator[Entry]:
        options = self._options
        self._warn_of_unread_pairs(re.findall(r'(?:^|[",;|\t])(\w+)(?=[",;|\t\r]|$)', lines.head.partition("\n")[0]))
        yield from read_entries(
            lines, self._fields, format=options.format, renamed=bool(options.field), quotes=not options.no_quotes
        )
        if self._written.name == "npy" and (count := lines.blank_rows):
            skipped = "1 blank row was skipped" if count == 1 else f"{count} blank rows were skipped"
            warnings.warn(f"{self.name}: {skipped}, so the array has fewer rows than the input", stacklevel=1)

    def _read_parquet(self, file: BinaryIO) -> Iterator[Entry]:
        with needing_pyarrow(self.name):
            from jax_ops.cli.parquet_records import ParquetRecords

        records = ParquetRecords(file, self.name, self._fields, takes_chats=self._task.takes_chats)
        self._unit, self.ids.column_type = "row", records.id_type
        self._warn_of_unread_pairs(records.names)
        return records.entries(keeps_id_type=self._written.name == "parquet")

    def _warn_of_unread_pairs(self, names: Sequence[str]) -> None:
        is_left_to_us = self._task.takes_pairs and len(self._fields) == 1 and not self._options.field
        if is_left_to_us and "text_pair" in map(fold, names):
            warnings.warn(f"{self.name}: 'text_pair' is not read; --text-pair 'text_pair' makes pairs", stacklevel=1)


def _fields(options: argparse.Namespace) -> Sequence[str]:
    task = TASKS[options.command]
    fields = list(options.field or task.fields)
    if task.takes_pairs:
        fields += [] if options.text_pair is None else [options.text_pair]
        if len(fields) > 2:
            raise ValueError(f"{options.command} reads a text or a pair, but got the fields {', '.join(fields)}")
    elif len(fields) != len(task.fields):
        raise ValueError(f"--field must be given once for each of {', '.join(task.fields)}, in that order")
    return fields
