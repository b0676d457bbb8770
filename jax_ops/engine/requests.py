"""Checks, errors and warnings for what callers ask of a model, which the text tasks share."""

import inspect
import itertools
import operator
import traceback
import warnings
from typing import SupportsIndex


class RecordError(ValueError):
    """One input among many is at fault. `index` counts from 0."""

    def __init__(self, name: str, index: int, reason: str) -> None:
        super().__init__(name, index, reason)
        self.name, self.index, self.reason = name, index, reason

    def __str__(self) -> str:
        return f"{self.name}[{self.index}] {self.reason}"


def as_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1 on, got {value!r}")
    return operator.index(value)


def warn_caller(message: str) -> None:
    """Warns at the line of the user's call, however deep in the package this is."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("jax_ops."), frames)
    warnings.warn(message, stacklevel=sum(1 for _ in own) + 1)
