"""What becomes of a record that has no result."""

from collections.abc import Iterable, Iterator

from jax_ops.cli.fields import Entry, InputError, Record
from jax_ops.cli.messages import say


class BadRecords:
    """Each stops the command, unless they are to be skipped."""

    def __init__(self, *, skips: bool, is_quiet: bool = False) -> None:
        self._skips, self._is_quiet = skips, is_quiet
        self._count, self._first = 0, ""

    def add(self, fault: InputError) -> None:
        if not self._skips:
            raise fault from None
        self._count += 1
        self._first = self._first or str(fault)
        if not self._is_quiet:
            say(f"skipped: {fault}")

    def sift(self, entries: Iterable[Entry]) -> Iterator[Record]:
        for entry in entries:
            if isinstance(entry, InputError):
                self.add(entry)
            else:
                yield entry

    def check_some_are_good(self, good: int) -> None:
        """If none is, the fault lies with a field's name or the format, and an old output is worth more than ours."""
        if self._count and not good:
            raise ValueError(f"every record is bad; the first is {self._first}")

    def sum_up(self, good: int) -> None:
        if self._skips:
            say(f"skipped {self._count} of {self._count + good} records")
