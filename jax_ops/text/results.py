"""What the tasks return."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Answer:
    """`text` is `context[start:end]`, and `score` is p(start) × p(end)."""

    text: str
    start: int
    end: int
    score: float


@dataclasses.dataclass(frozen=True)
class Classification:
    """The likeliest label, and the probability of each."""

    label: str
    probabilities: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Generation:
    """The continuation without EOS, and its `ids`, which do include a final EOS."""

    text: str
    ids: list[int]
    finish_reason: Literal["eos", "length"]
