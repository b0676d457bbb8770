"""Reads the options of a config.json, with errors that name them."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NoReturn, TypeVar

Meaning = TypeVar("Meaning")


@dataclasses.dataclass(frozen=True)
class Options:
    """A config's values by their kinds. An option that is null has its default, except in `optional_size`.

    Attributes:
        defaults: Those of the family's config class in transformers.
        spellings: The names that the family takes in place of an option's usual one, with spaces between them. The
            first that a config has counts, and the last is written. With none, the option is fixed.
    """

    values: Mapping[str, object]
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def has(self, key: str) -> bool:
        return any(self.values.get(name) is not None for name in self._names(key))

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._value(key, default)
        if type(value) is not int or value < 0:
            self._refuse(key, "a whole number", value)
        if value < least:
            self._refuse(key, f"at least {least}", value)
        return value

    def optional_size(self, key: str) -> int | None:
        return None if self.values.get(key, self.defaults.get(key)) is None else self.size(key)

    def fraction(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
            self._refuse(key, "a number from 0 up to 1", value)
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            self._refuse(key, "a positive number", value)
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._value(key, default)
        if not isinstance(value, bool):
            self._refuse(key, "true or false", value)
        return value

    def choice(self, key: str, meanings: Mapping[str, Meaning], default: str | None = None) -> Meaning:
        """What the option's value stands for."""
        return meanings[self._one_of(key, self._value(key, default), meanings)]

    def choices(self, key: str, names: Collection[str], count: int) -> list[str]:
        values = self._value(key, None)
        if not isinstance(values, list | tuple) or len(values) != count:
            self._refuse(key, f"a list of {count} names", values)
        return [self._one_of(key, value, names) for value in values]

    def ids(self, key: str) -> tuple[int, ...]:
        value = self.values.get(key)
        ids = () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
        if any(type(token) is not int for token in ids):
            self._refuse(key, "an id or a list of ids", value)
        return ids

    def section(self, key: str) -> Mapping[str, object]:
        value = self._value(key, {})
        if not isinstance(value, Mapping):
            self._refuse(key, "an object", value)
        return value

    def require(self, implemented: Mapping[str, object]) -> None:
        """Refuses any value of these options but the one that is implemented."""
        for key, value in implemented.items():
            if self.values.get(key) not in (None, value):
                raise ValueError(f"the option {key} = {self.values[key]!r} is not supported, only {value!r}")

    def changed(self, changes: Mapping[str, object]) -> dict[str, object]:
        """The values with `changes`, which go under every name that the config has for them."""
        values = dict(self.values)
        for key, value in changes.items():
            names = self._names(key)
            values |= {name: value for name in names if name in values or name == names[-1]}
        return values

    def _names(self, key: str) -> list[str]:
        return self.spellings.get(key, key).split()

    def _spelling(self, key: str) -> str:
        return next((name for name in self._names(key) if self.values.get(name) is not None), key)

    def _value(self, key: str, default: object) -> object:
        return self.values[self._spelling(key)] if self.has(key) else self.defaults.get(key, default)

    def _one_of(self, key: str, value: object, names: Collection[str]) -> str:
        if not isinstance(value, str) or value not in names:
            raise ValueError(f"the option {self._spelling(key)} = {value!r} is not supported, only {', '.join(names)}")
        return value

    def _refuse(self, key: str, wanted: str, value: object) -> NoReturn:
        raise ValueError(f"the option {self._spelling(key)} must be {wanted}, got {value!r}")
