"""Writes results as Parquet, a row group at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jax_ops.cli.columns import Columns, Kind, ListOf, Row, Vector
from jax_ops.cli.fields import Record
from jax_ops.cli.ids import Ids, fits
from jax_ops.cli.json_output import to_json

_MOST_ROWS, _MOST_VALUES = 4096, 1 << 21  # of a row group

_Group = list[tuple[Record, Row]]


def write_parquet(
    file: BinaryIO,
    results: Iterable[tuple[Record, Row]],
    columns: Columns,
    ids: Ids,
    reject: Callable[[Record, str], None],
) -> None:
    """`reject` gets a record from a pipe whose id came too late to change the type."""
    groups = _groups(results, min(_MOST_ROWS, 1 + _MOST_VALUES // _width(columns)))
    first = next(groups, [])
    id_type = ids.type_name

    def has_fitting_id(record: Record) -> bool:
        if ids.column_type is not None or fits(record.id, id_type):
            return True
        reject(record, f"the id is no {id_type}, as those before it were; from a named file, ids of any type are taken")
        return False

    types = {name: _arrow_type(kind) for name, kind in columns.items()}
    schema = pa.schema({"id": pa.type_for_alias(id_type) if ids.column_type is None else ids.column_type, **types})
    with pq.ParquetWriter(file, schema, use_dictionary=["label", "finish_reason"]) as writer:
        for group in itertools.chain([first], groups):
            if rows := [row for record, row in group if has_fitting_id(record)]:
                arrays = [_array([row[field.name] for row in rows], field.type) for field in schema]
                writer.write_batch(pa.record_batch(arrays, schema=schema))


def _groups(results: Iterable[tuple[Record, Row]], size: int) -> Iterator[_Group]:
    remaining = iter(results)
    while group := list(itertools.islice(remaining, size)):
        yield group


def _width(kind: Kind) -> int:
    if isinstance(kind, dict):
        return sum(map(_width, kind.values()))
    return kind.size if isinstance(kind, Vector) else 1


def _arrow_type(kind: Kind) -> pa.DataType:
    if isinstance(kind, Vector):
        return pa.list_(pa.float32(), kind.size)
    if isinstance(kind, ListOf):
        return pa.list_(_arrow_type(kind.member))
    if isinstance(kind, dict):
        return pa.struct({name: _arrow_type(member) for name, member in kind.items()})
    return pa.type_for_alias(kind)


def _array(values: list[object], kind: pa.DataType) -> pa.Array:
    if isinstance(values[0], np.ndarray):
        return pa.FixedSizeListArray.from_arrays(np.concatenate(values), type=kind)  # type: ignore[arg-type]
    if kind == pa.string() and not isinstance(values[0], pa.Scalar):
        values = [None if value is None else _as_utf8(value) for value in values]
    return pa.array(values, kind)


def _as_utf8(value: object) -> bytes:
    text = value if isinstance(value, str) else to_json(value)
    return text.encode(errors="backslashreplace")  # JSON can spell half a surrogate pair
