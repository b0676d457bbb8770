"""Cuts a stream of records into bursts, so that a result never waits long for records that come after its own.

The tasks read thousands of records ahead. Run on one burst after another, they finish what they hold whenever the
source is slow, and before its error is raised.
"""

import collections
import contextvars
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Generic, TypeVar

from jax_ops.engine.thread_bound import is_thread_bound

Record = TypeVar("Record")
Result = TypeVar("Result")
Bursts = Iterable[Iterable[Record]]

_PATIENCE = 0.2  # the seconds that a record may spend waiting for later ones
_MOST_RECORDS, _MOST_CHARACTERS = 1024, 1_000_000  # that have arrived and are not yet taken


@dataclasses.dataclass(frozen=True)
class Ready(Generic[Record]):
    """Records that never keep their reader waiting. Their batches, and so their results' bits, ignore the clock."""

    records: Iterable[Record]

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)


def may_stall(source: Iterable[object]) -> bool:
    """Whether to read `source` on a thread of its own, which is the only way to go on while it blocks."""
    return not (isinstance(source, Ready | Sequence) or hasattr(source, "ndim") or is_thread_bound(source))


def answer_promptly(
    records: Iterable[Record], task: Callable[[Bursts[Record]], Iterable[Result]], *, on_thread: bool
) -> Iterator[Result]:
    """`task` gives a result for each record, and finishes a burst before it asks for the next."""
    feed = _ThreadFeed(records) if on_thread else _Feed(records)
    results = task(feed.bursts())  # here and not in the generator, so that wrong options raise at once

    def answer() -> Iterator[Result]:
        try:
            for result in results:
                feed.note_answer()
                yield result
        finally:
            feed.close()
        if feed.error:
            raise feed.error

    return answer()


class _Feed(Generic[Record]):
    """One burst, which ends where the source fails."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = records
        self.error: BaseException | None = None

    def bursts(self) -> Iterator[Iterator[Record]]:
        yield self._until_error(Exception)

    def note_answer(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _until_error(self, kind: type[BaseException]) -> Iterator[Record]:
        try:
            yield from self._records
        except GeneratorExit:
            raise
        except kind as error:
            self.error = error


class _ThreadFeed(_Feed[Record]):
    """A burst also ends once its oldest unanswered record has waited too long for the source."""

    def __init__(self, records: Iterable[Record]) -> None:
        super().__init__(records)
        self._changed = threading.Condition()
        self._arrived: list[Record] = []
        self._characters = 0
        self._ended = self._closed = False
        self._waited = 0.0  # a clock that runs only while the source keeps us waiting
        self._taken_at: collections.deque[float] = collections.deque()  # on that clock, for each unanswered record

    def bursts(self) -> Iterator[Iterator[Record]]:
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=[self._read], name="jax_ops-reader", daemon=True).start()
        while taken := self._take(timeout=None):
            yield self._burst(taken)

    def note_answer(self) -> None:
        self._taken_at.popleft()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _burst(self, taken: list[Record]) -> Iterator[Record]:
        while taken:
            yield from taken
            patience = _PATIENCE - (self._waited - self._taken_at[0] if self._taken_at else 0)
            taken = self._take(patience) if patience > 0 else []

    def _take(self, timeout: float | None) -> list[Record]:
        """All that has arrived, which is nothing only after the timeout or the source's end."""
        with self._changed:
            start = time.monotonic()
            self._changed.wait_for(lambda: self._arrived or self._ended, timeout)
            self._waited += time.monotonic() - start
            taken, self._arrived, self._characters = self._arrived, [], 0
            self._changed.notify()
        self._taken_at.extend([self._waited] * len(taken))
        return taken

    def _read(self) -> None:
        for record in self._until_error(BaseException):
            with self._changed:
                self._arrived.append(record)
                self._characters += _characters(record)
                self._changed.notify()
                self._changed.wait_for(self._wants_more)
                if self._closed:
                    return
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _wants_more(self) -> bool:
        return self._closed or (len(self._arrived) < _MOST_RECORDS and self._characters < _MOST_CHARACTERS)


def _characters(record: object) -> int:
    """Of a text, a pair of texts, or the ids of a prompt."""
    if isinstance(record, tuple):
        return sum(map(len, record))
    return len(record) if isinstance(record, Sized) else 0
