"""The ids that tie results to their records."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from jax_ops.cli.fields import Absent, Record

if TYPE_CHECKING:
    import pyarrow as pa

# Parquet's types for the ids of a text file, the best first. Any id can be spelled as a string.
_TYPES: dict[str, Callable[[object], bool]] = {
    "int64": lambda id: type(id) is int and -(2**63) <= id < 2**63,
    "uint64": lambda id: type(id) is int and 0 <= id < 2**64,
    "double": lambda id: type(id) is float or (type(id) is int and abs(id) <= 2**53),
    "bool": lambda id: type(id) is bool,
    "string": lambda id: True,
}


def fits(id: object, type_name: str) -> bool:
    return id is None or _TYPES[type_name](id)


class Ids:
    """Gives a record without an id its number, and follows which type would hold all ids so far.

    Attributes:
        column_type: That of a Parquet input's own column of ids.
    """

    def __init__(self, input_name: str) -> None:
        self.column_type: pa.DataType | None = None
        self._input_name, self._types = input_name, list(_TYPES)
        self._has_numbered = self._has_kept = False

    @property
    def type_name(self) -> str:
        return self._types[0]

    def identify(self, record: Record, number: int) -> Record:
        is_absent = record.id is Absent.ID
        was_mixed = self._has_numbered and self._has_kept
        self._has_numbered |= is_absent
        self._has_kept |= not is_absent
        if self._has_numbered and self._has_kept and not was_mixed:
            reason = "only some records have an id; the others get their number, which may equal one of those ids"
            warnings.warn(f"{self._input_name}: {reason}", stacklevel=1)
        if is_absent:
            record = record._replace(id=number)
        self._types = [name for name in self._types if fits(record.id, name)]
        return record
