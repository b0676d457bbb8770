"""The model at work: it is given the records' values, and its results are matched with the records again."""

import argparse
import collections
from collections.abc import Iterable, Iterator

import numpy as np

from jax_ops.cli import loading
from jax_ops.cli.bad_records import BadRecords
from jax_ops.cli.columns import Columns, Row
from jax_ops.cli.fields import Absent, Record, Value
from jax_ops.cli.source import Source
from jax_ops.cli.tasks import TASKS
from jax_ops.engine.feed import Ready
from jax_ops.engine.requests import RecordError


class Job:
    """
    Attributes:
        answered: How many records have had a result.
    """

    def __init__(self, options: argparse.Namespace, source: Source, bad: BadRecords) -> None:
        self._model = loading.load_model(options)
        self._source, self._bad = source, bad
        self._command, self._task = options.command, TASKS[options.command]
        self._keywords = {keyword: getattr(options, keyword) for keyword in self._task.keywords if keyword in options}
        self._pending: collections.deque[Record] = collections.deque()  # taken by the model, and not yet answered
        self.answered = 0

    def columns(self) -> Columns:
        return self._task.columns(self._model, self._keywords)

    def results(self, records: Iterable[Record]) -> Iterator[tuple[Record, Row]]:
        values = map(self._take, records)
        return self._match(self._stream(values), values)  # the first stream starts now, to check the keywords

    def show_as_generated(self, record: Record) -> None:
        [prompt] = record.values
        try:
            self._model.generate(prompt, on_text=lambda text: print(text, end="", flush=True), **self._keywords)
        except RecordError as error:
            raise self._source.error(record, f"the record {error.reason}") from None
        print()
        self.answered += 1

    def reject(self, record: Record, reason: str) -> None:
        """Takes back a result that cannot be written."""
        self.answered -= 1
        self._bad.add(self._source.error(record, reason))

    def _take(self, record: Record) -> Value | tuple[Value, ...]:
        self._pending.append(record._replace(values=()))
        return record.values if len(record.values) > 1 else record.values[0]

    def _stream(self, values: Iterator[object]) -> Iterator[object]:
        return self._model.stream(self._command, Ready(values) if self._source.is_file else values, **self._keywords)

    def _match(self, results: Iterator[object], values: Iterator[object]) -> Iterator[tuple[Record, Row]]:
        while True:
            try:
                yield from self._rows(results)
                return
            except RecordError as error:
                # A stream reads no further than a record that it refuses, and answers all before it.
                [refused] = self._pending
                self._pending.clear()
                self._bad.add(self._source.error(refused, f"the record {error.reason}"))
            if "seed" in self._task.keywords:  # each stream counts from 0, and would draw the same numbers again
                self._keywords["seed"] = self._keywords.get("seed", 0) + 1
            results = self._stream(values)

    def _rows(self, results: Iterator[object]) -> Iterator[tuple[Record, Row]]:
        for result in results:
            record = self._pending.popleft()
            self.answered += 1
            if np.isfinite(self._task.numbers(result)).all():
                row = self._task.to_json(result)
                yield record, row if record.id is Absent.ID else {"id": record.id, **row}
            else:
                self.reject(record, "the model's result is not finite; try --dtype float32")
