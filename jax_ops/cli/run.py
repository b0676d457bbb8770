"""Runs a task: records flow from the input through the model to the output, a batch at a time."""

import argparse
import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from jax_ops.cli import loading
from jax_ops.cli.fields import NO_ID, Record
from jax_ops.cli.lines import InputError, Lines
from jax_ops.cli.output import is_same_file, open_output, write_json_lines, write_npy
from jax_ops.cli.records import read_records
from jax_ops.cli.tasks import TASKS


def run(options: argparse.Namespace) -> None:
    as_npy = (options.output or "").lower().endswith(".npy")
    if as_npy and options.command != "embed":
        raise ValueError(f"{options.output}: only embed writes .npy; {options.command} writes JSON Lines")
    with open_output(options.output) as output:
        # A file is read through once first: a fault on its last line then costs no work, and the bar has a length.
        total = sum(1 for _ in read(options)) if os.path.isfile(options.file or "") and options.file != "-" else None
        records = read(options)
        first = list(itertools.islice(records, 2))
        job = _Job(options)
        if options.command == "generate" and len(first) == 1 and output.isatty():
            return job.show_as_generated(first[0])
        results = job.results(itertools.chain(first, records))
        with tqdm(results, total=total, unit=" records", disable=output.isatty() or None) as bar:
            if as_npy:
                write_npy(output, (vector for _, vector in bar), job.model.describe()["embedding_size"])
            else:
                write_json_lines(output, itertools.starmap(job.to_json, bar))


def read(options: argparse.Namespace) -> Iterator[Record]:
    fields = TASKS[options.command].fields
    if options.field and len(options.field) != len(fields):
        raise ValueError(f"--field must be given once for each of {', '.join(fields)}, in that order")
    from_stdin = options.file in (None, "-")
    with contextlib.nullcontext(sys.stdin.buffer) if from_stdin else open(options.file, "rb") as stream:
        if options.output and os.path.isfile(options.output) and is_same_file(options.output, stream):
            raise ValueError(f"{options.output}: this is the input, which the output would replace")
        if stream.isatty():
            print("jax-ops: reading from the terminal; Ctrl-D ends the input", file=sys.stderr)
        lines = Lines(stream, _input_name(options), options.encoding)
        how = {"format": options.format, "renamed": bool(options.field), "quotes": not options.no_quotes}
        yield from read_records(lines, options.field or fields, **how)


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

    def results(self, records: Iterable[Record]) -> Iterator[tuple[Record, Any]]:
        return self._match(self.model.stream(self._command, map(self._take, records), **self._keywords))

    def show_as_generated(self, record: Record) -> None:
        prompt, show = self._take(record), lambda text: print(text, end="", flush=True)
        with self._naming_lines():
            self.model.generate(prompt, on_text=show, **self._keywords)
        print()

    def to_json(self, record: Record, result: Any) -> dict[str, Any]:
        return ({} if record.id is NO_ID else {"id": record.id}) | self._task.to_json(result)

    def _take(self, record: Record) -> Any:
        self._pending.append(record._replace(values=()))
        return record.values if len(record.values) > 1 else record.values[0]

    def _match(self, results: Iterable[Any]) -> Iterator[tuple[Record, Any]]:
        with self._naming_lines():
            for result in results:
                record, self._answered = self._pending.popleft(), self._answered + 1
                if not _is_finite(result):
                    raise InputError(self._name, record.line, "the model's result is not finite; try --dtype float32")
                yield record, result

    @contextlib.contextmanager
    def _naming_lines(self) -> Iterator[None]:
        from jax_ops.models.requests import RecordError

        try:
            yield
        except RecordError as error:
            line = self._pending[error.index - self._answered].line
            raise InputError(self._name, line, f"the record {error.reason}") from None


def _is_finite(result: Any) -> bool:
    numbers = result if isinstance(result, np.ndarray | np.floating) else getattr(result, "score", 0)
    return bool(np.isfinite([*result.probabilities.values()] if hasattr(result, "probabilities") else numbers).all())
