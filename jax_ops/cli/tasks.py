"""What each task reads, takes as flags and writes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from jax_ops.cli.columns import Columns, ListOf, Vector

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
    columns: Callable[[Mapping[str, Any]], Columns]  # those of `to_json`, from the model's description and the keywords
    takes_chats: bool = False
    takes_pairs: bool = False  # besides single texts


def _answer_to_json(answer: "Answer") -> dict[str, object]:
    return {"answer": answer.text, "start": answer.start, "end": answer.end, "score": answer.score}


def _probabilities(classification: "Classification") -> list[float]:
    return list(classification.probabilities.values())


_SPAN: Columns = {"start": "int64", "end": "int64", "score": "float64"}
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
        columns=lambda facts: {"embedding": Vector(facts["embedding_size"])},
    ),
    "rerank": Task(
        "how well each passage fits its query",
        ("query", "passage"),
        _MAX_LENGTH,
        to_json=lambda logit: {"logit": logit},
        numbers=lambda logit: logit,
        columns=lambda facts: {"logit": "float32"},
    ),
    "answer": Task(
        "the span of each context that answers its question",
        ("question", "context"),
        _MAX_LENGTH,
        to_json=_answer_to_json,
        numbers=lambda answer: answer.score,
        columns=lambda facts: {"answer": "string", **_SPAN},
    ),
    "classify": Task(
        "a label for each text",
        ("text",),
        _MAX_LENGTH,
        to_json=dataclasses.asdict,
        numbers=_probabilities,
        columns=lambda facts: {"label": "string", "probabilities": dict.fromkeys(facts["labels"], "float64")},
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
        columns=lambda facts: {"text": "string", "ids": ListOf("int32"), "finish_reason": "string"},
        takes_chats=True,
    ),
}
