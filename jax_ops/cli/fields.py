"""A record or its fault, and how its fields are found and checked."""

import enum
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

MAX_ID_DEPTH = 32
TOO_DEEP = "the JSON is nested too deeply"

JsonValue: TypeAlias = "str | float | bool | list[JsonValue] | dict[str, JsonValue] | None"
Value = str | list[dict[str, JsonValue]]  # a text, or the messages of a chat


class Absent(enum.Enum):
    """Unlike None, which is an id that JSON can spell."""

    ID = enum.auto()


class Record(NamedTuple):
    line: int  # where it starts; in Parquet, its row
    values: tuple[Value, ...]
    id: "JsonValue | Absent" = Absent.ID


class InputError(ValueError):
    def __init__(self, name: str, line: int, reason: str, *, unit: str = "line") -> None:
        super().__init__(f"{name}, {unit} {line}: {reason}")


# A reader gives a fault in place of its record if it can go on to the next one, and raises it if it cannot.
Entry = Record | InputError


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


def checked_value(field: str, value: JsonValue) -> Value:
    """Whether the task takes a chat is for the model to say."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value:
        messages = [message for message in value if isinstance(message, dict)]
        if len(messages) == len(value):
            return messages
    raise ValueError(f"the field {field!r} must be a string, but is {kind_of(value)}")


def checked_id(value: JsonValue, depth: int = 0) -> JsonValue:
    """An id is written out again, so it must be JSON that any reader takes."""
    if depth > MAX_ID_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, float) and not abs(value) < float("inf"):
        raise ValueError(f"the id holds {value}, which JSON does not allow")
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            checked_id(member, depth + 1)
    return value


def kind_of(value: JsonValue) -> str:
    kinds = {str: "a string", list: "an array", dict: "an object", int: "a number"}
    return kinds.get(type(value)) or json.dumps(value)
