"""Reads records from Parquet: only the columns that are needed, and those a page at a time."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from jax_ops.cli.fields import Absent, Entry, InputError, JsonValue, Record, checked_id, checked_value, find, missing

_BATCH_ROWS, _BUFFER_BYTES = 64, 1 << 16


class ParquetRecords:
    """The rows of a file whose columns have been checked.

    Attributes:
        names: Of all its columns.
        id_type: None if it has no column of ids.
    """

    def __init__(self, file: BinaryIO, name: str, fields: Sequence[str], *, takes_chats: bool) -> None:
        self._name = name
        with self._naming_damage():
            # By default, Arrow holds a column's whole row group.
            self._file = pq.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            self._schema = self._file.schema_arrow
        self.names: list[str] = self._schema.names
        try:
            self._columns = [self._text_column(field, takes_chats) for field in fields]
            place = find("id", self.names)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        self._id_column = None if place is None else self.names[place]
        self.id_type = None if place is None else _value_type(self._schema.types[place])

    def entries(self, *, keeps_id_type: bool) -> Iterator[Entry]:
        """With `keeps_id_type`, ids stay Arrow's scalars. Otherwise they are as JSON spells them."""
        for row, (*cells, id) in enumerate(self._rows(), 1):
            try:
                values = tuple(map(checked_value, self._columns, map(_as_value, cells)))
                if isinstance(id, pa.Scalar):
                    spelled = checked_id(_as_json(id))
                    id = id if keeps_id_type else spelled
                yield Record(row, values, id)
            except UnicodeDecodeError:
                yield InputError(self._name, row, "is not valid utf-8", unit="row")
            except ValueError as error:
                yield InputError(self._name, row, str(error), unit="row")

    def _text_column(self, field: str, takes_chats: bool) -> str:
        if (place := find(field, self.names)) is None:
            raise ValueError(missing(field, self.names))
        kind = _value_type(self._schema.types[place])
        is_text = kind in (pa.string(), pa.large_string(), pa.string_view())
        is_chat = isinstance(kind, pa.ListType | pa.LargeListType) and pa.types.is_struct(kind.value_type)
        if not (is_text or (is_chat and takes_chats)) and self._file.metadata.num_rows:  # no rows, no telling type
            wanted = "strings or lists of messages" if takes_chats else "strings"
            raise ValueError(f"the column {self.names[place]!r} must hold {wanted}, but its type is {kind}")
        return self.names[place]

    def _rows(self) -> Iterator[tuple[pa.Scalar, ...]]:
        """The cells of each row, and then its id."""
        columns = [*self._columns, self._id_column] if self._id_column else self._columns
        index = self._index()
        with self._naming_damage():
            for batch in self._file.iter_batches(_BATCH_ROWS, columns=list(dict.fromkeys(columns)), use_threads=False):
                ids = batch[self._id_column].cast(self.id_type) if self._id_column else index
                yield from zip(*(batch[name] for name in self._columns), ids, strict=False)

    def _index(self) -> Iterator[int | Absent]:
        """pandas stores an index of evenly spaced ids as a note, not as a column."""
        for index in (self._schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict) and find("id", [str(index["name"])]) is not None:
                return itertools.count(index["start"], index["step"])
        return itertools.repeat(Absent.ID)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{self._name}: cannot be read as Parquet ({str(error).strip()})") from None


def _value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _as_value(cell: pa.Scalar) -> JsonValue:
    value: JsonValue = cell.as_py()
    if not isinstance(value, list):
        return value
    # Every message has every key of the column, and a chat template asks which keys are there.
    return [
        {key: item for key, item in message.items() if item is not None} if isinstance(message, dict) else message
        for message in value
    ]


def _as_json(id: pa.Scalar) -> JsonValue:
    value: JsonValue = (id.cast(pa.string()) if pa.types.is_temporal(id.type) else id).as_py()
    if not isinstance(value, str | int):
        value = json.loads(json.dumps(value, default=lambda part: part.hex() if isinstance(part, bytes) else str(part)))
    return value
