"""The types of a task's output, from which CSV takes its header and Parquet its schema, even with no records."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias


@dataclasses.dataclass(frozen=True)
class Vector:
    """Of float32."""

    size: int


@dataclasses.dataclass(frozen=True)
class ListOf:
    member: "Kind"


Kind: TypeAlias = 'Literal["string", "int32", "int64", "float32", "float64"] | Vector | ListOf | Columns'
Columns: TypeAlias = dict[str, Kind]
Row = Mapping[str, Any]  # a value for each of the columns, and perhaps an id
