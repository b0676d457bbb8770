"""A record, and how its fields are found by name."""

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

JsonValue: TypeAlias = "str | float | bool | list[JsonValue] | dict[str, JsonValue] | None"
Value = str | list[dict[str, JsonValue]]  # a text, or the messages of a chat


class Absent(enum.Enum):
    """Unlike None, which is an id that JSON can spell."""

    ID = enum.auto()


class Record(NamedTuple):
    line: int  # where it starts
    values: tuple[Value, ...]
    id: "JsonValue | Absent" = Absent.ID


def fold(name: str) -> str:
    return name.strip().casefold()


def find(field: str, names: Sequence[str]) -> int | None:
    """The place of `field` among `names`: spelled exactly so or, failing that, in any letter case."""
    places = [i for i, name in enumerate(names) if name == field]
    places = places or [i for i, name in enumerate(names) if fold(name) == fold(field)]
    if len(places) > 1:
        raise ValueError(f"has {len(places)} fields called {field!r}; rename all but one")
    return places[0] if places else None


def missing(field: str, names: Iterable[str]) -> str:
    shown = ", ".join(repr(name[:30]) for name in list(names)[:12])
    return f"has no field {field!r}, only {shown or 'nothing'}; --field names the one to read"
