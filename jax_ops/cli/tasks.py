"""What each task reads, takes as flags and writes."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from jax_ops.text import Answer, Classification

_Result = TypeVar("_Result")


class Flag(NamedTuple):
    """How the command reads a keyword of the model's method. A `bool` is a pair of flags, `--x` and `--no-x`."""

    kind: type
    metavar: str | None
    help: str
    choices: tuple[str, ...] | None = None


class Task(NamedTuple, Generic[_Result]):
    help: str
    fields: tuple[str, ...]
    keywords: dict[str, Flag]
    to_json: Callable[[_Result], dict[str, object]]
    numbers: Callable[[_Result], ArrayLike]  # those of a result that an overflow would spoil


def _answer_to_json(answer: "Answer") -> dict[str, object]:
    return {"answer": answer.text, "start": answer.start, "end": answer.end, "score": answer.score}


def _probabilities(classification: "Classification") -> list[float]:
    return list(classification.probabilities.values())


_MAX_LENGTH = {"max_length": Flag(int, "N", "the most tokens that the model reads at once (default: its limit)")}

TASKS: dict[str, Task[Any]] = {
    "embed": Task(
        "a vector for each text",
        ("text",),
        {
            "prefix": Flag(str, "TEXT", 'put before every text, such as "query: "'),
            **_MAX_LENGTH,
            "pooling": Flag(str, None, "default: what the checkpoint says", choices=("mean", "cls", "max")),
            "normalize": Flag(bool, None, "scale each vector to length 1"),
        },
        to_json=lambda embedding: {"embedding": embedding},
        numbers=lambda embedding: embedding,
    ),
    "rerank": Task(
        "how well each passage fits its query",
        ("query", "passage"),
        _MAX_LENGTH,
        to_json=lambda logit: {"logit": logit},
        numbers=lambda logit: logit,
    ),
    "answer": Task(
        "the span of each context that answers its question",
        ("question", "context"),
        _MAX_LENGTH,
        to_json=_answer_to_json,
        numbers=lambda answer: answer.score,
    ),
    "classify": Task(
        "a label for each text", ("text",), _MAX_LENGTH, to_json=dataclasses.asdict, numbers=_probabilities
    ),
    "generate": Task(
        "a continuation of each prompt",
        ("prompt",),
        {
            "max_new_tokens": Flag(int, "N", "default: 64"),
            "num_beams": Flag(int, "N", "more than 1 is beam search"),
            "temperature": Flag(float, "T", "0, the default, is greedy"),
            "top_k": Flag(int, "K", "sample among the K likeliest tokens"),
            "top_p": Flag(float, "P", "sample among the likeliest tokens that add up to P"),
            "seed": Flag(int, "N", "the same seed repeats a sample (default: 0)"),
        },
        to_json=dataclasses.asdict,
        numbers=lambda generation: (),
    ),
}
