"""Runs a task: records flow from the input through the model to the output, a batch at a time."""

import argparse
import collections
import contextlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from tqdm import tqdm

from jax_ops.cli import loading
from jax_ops.cli.fields import Absent, Record, Value
from jax_ops.cli.lines import InputError, Lines
from jax_ops.cli.output import feeds_back, is_same_file, open_output, write_json_lines, write_npy, writes_npy
from jax_ops.cli.records import read_records
from jax_ops.cli.tasks import TASKS
from jax_ops.engine.feed import Ready
from jax_ops.engine.requests import RecordError

if TYPE_CHECKING:
    from jax_ops.text.results import Result

_SECOND_PROMPT_SECONDS = 0.5


def run(options: argparse.Namespace) -> None:
    as_npy = writes_npy(options.output)
    if as_npy and options.command != "embed":
        raise ValueError(f"{options.output}: only embed writes .npy; {options.command} writes JSON Lines")
    with open_output(options.output, rewinds=as_npy) as output:
        # A file is read through once first: a fault on its last line then costs no work, and the bar has a length.
        is_named_file = options.file != "-" and os.path.isfile(options.file or "")
        total = sum(1 for _ in _read(options, output, as_npy)) if is_named_file else None
        rest = _read(options, output, as_npy)
        first = list(itertools.islice(rest, 1))  # so that a fault there does not wait for the model
        job = _Job(options)
        if options.command == "generate" and first and output.isatty():
            has_ended, rest = _look_ahead(rest)
            if has_ended:
                return job.show_as_generated(first[0])
        results = job.results(itertools.chain(first, rest), is_file=is_named_file or _is_redirected_file(options))
        with tqdm(results, total=total, unit=" records", disable=output.isatty() or None) as bar:
            if as_npy:
                write_npy(output, (np.asarray(vector) for _, vector in bar), job.model.describe()["embedding_size"])
            else:
                write_json_lines(output, itertools.starmap(job.to_json, bar))


def _read(options: argparse.Namespace, output: BinaryIO, as_npy: bool) -> Iterator[Record]:
    fields = TASKS[options.command].fields
    if options.field and len(options.field) != len(fields):
        raise ValueError(f"--field must be given once for each of {', '.join(fields)}, in that order")
    with _open_input(options) as stream:
        if options.output and os.path.isfile(options.output) and is_same_file(options.output, stream):
            raise ValueError(f"{options.output}: this is the input, which the output would replace")
        if feeds_back(output, stream):
            raise ValueError(f"{_input_name(options)}: the output goes there too, and would be read as input")
        if stream.isatty():
            print("jax-ops: reading from the terminal; Ctrl-D ends the input", file=sys.stderr)
        lines = Lines(stream, _input_name(options), options.encoding)
        yield from read_records(
            lines,
            options.field or fields,
            format=options.format,
            renamed=bool(options.field),
            quotes=not options.no_quotes,
        )
    if as_npy and (count := lines.blank_rows):
        skipped = "1 blank row was skipped" if count == 1 else f"{count} blank rows were skipped"
        warnings.warn(f"{lines.name}: {skipped}, so {options.output} has fewer rows than the input", stacklevel=1)


def _open_input(options: argparse.Namespace) -> contextlib.AbstractContextManager[BinaryIO]:
    """Unbuffered. A buffer waits until it is full, and has a lock that a waiting thread would hold as Python exits."""
    if options.file in (None, "-"):
        return contextlib.nullcontext(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))
    return open(options.file, "rb", buffering=0)


def _is_redirected_file(options: argparse.Namespace) -> bool:
    return options.file in (None, "-") and os.path.isfile("/dev/stdin") and is_same_file("/dev/stdin", sys.stdin)


def _look_ahead(records: Iterator[Record]) -> tuple[bool, Iterator[Record]]:
    """Whether `records` end within a moment, with none; and the records."""
    following: Future[list[Record]] = Future()

    def read_one() -> None:
        try:
            following.set_result(list(itertools.islice(records, 1)))
        except Exception as error:
            following.set_exception(error)

    def again() -> Iterator[Record]:
        yield from following.result()
        yield from records

    threading.Thread(target=read_one, daemon=True).start()
    is_read = wait([following], _SECOND_PROMPT_SECONDS).done and not following.exception()
    return bool(is_read) and not following.result(), again()


def _input_name(options: argparse.Namespace) -> str:
    return "standard input" if options.file in (None, "-") else options.file


class _Job:
    """The model with its keywords, and the records that it has taken and not yet answered."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.model = loading.load_model(options)
        self._name, self._command, self._task = _input_name(options), options.command, TASKS[options.command]
        self._keywords = {keyword: getattr(options, keyword) for keyword in self._task.keywords if keyword in options}
        self._pending: collections.deque[Record] = collections.deque()
        self._answered = 0

    def results(self, records: Iterable[Record], *, is_file: bool) -> Iterator[tuple[Record, "Result"]]:
        values = map(self._take, records)
        return self._match(self.model.stream(self._command, Ready(values) if is_file else values, **self._keywords))

    def show_as_generated(self, record: Record) -> None:
        [prompt] = record.values
        self._take(record)
        with self._naming_lines():
            self.model.generate(prompt, on_text=lambda text: print(text, end="", flush=True), **self._keywords)
        print()

    def to_json(self, record: Record, result: "Result") -> dict[str, object]:
        fields = self._task.to_json(result)
        return fields if record.id is Absent.ID else {"id": record.id, **fields}

    def _take(self, record: Record) -> Value | tuple[Value, ...]:
        self._pending.append(record._replace(values=()))
        return record.values if len(record.values) > 1 else record.values[0]

    def _match(self, results: Iterable["Result"]) -> Iterator[tuple[Record, "Result"]]:
        with self._naming_lines():
            for result in results:
                record = self._pending.popleft()
                self._answered += 1
                if not np.isfinite(self._task.numbers(result)).all():
                    raise InputError(self._name, record.line, "the model's result is not finite; try --dtype float32")
                yield record, result

    @contextlib.contextmanager
    def _naming_lines(self) -> Iterator[None]:
        try:
            yield
        except RecordError as error:
            line = self._pending[error.index - self._answered].line
            raise InputError(self._name, line, f"the record {error.reason}") from None
