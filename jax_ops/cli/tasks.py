"""What each task reads, takes as flags and writes."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple


class Task(NamedTuple):
    help: str
    fields: tuple[str, ...]
    keywords: dict[str, dict[str, Any]]  # of the model's method, each with how argparse is to read its flag
    to_json: Callable[[Any], dict[str, Any]]


def _flag(kind: type, metavar: str, help: str) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": help}


_MAX_LENGTH = {"max_length": _flag(int, "N", "the most tokens that the model reads at once (default: its limit)")}

TASKS = {
    "embed": Task(
        "a vector for each text",
        ("text",),
        {
            "prefix": _flag(str, "TEXT", 'put before every text, such as "query: "'),
            **_MAX_LENGTH,
            "pooling": {"choices": ["mean", "cls", "max"], "help": "default: what the checkpoint says"},
            "normalize": {"action": argparse.BooleanOptionalAction, "help": "scale each vector to length 1"},
        },
        lambda embedding: {"embedding": embedding},
    ),
    "rerank": Task(
        "how well each passage fits its query", ("query", "passage"), _MAX_LENGTH, lambda logit: {"logit": logit}
    ),
    "answer": Task(
        "the span of each context that answers its question",
        ("question", "context"),
        _MAX_LENGTH,
        lambda found: {"answer": found.text, "start": found.start, "end": found.end, "score": found.score},
    ),
    "classify": Task("a label for each text", ("text",), _MAX_LENGTH, dataclasses.asdict),
    "generate": Task(
        "a continuation of each prompt",
        ("prompt",),
        {
            "max_new_tokens": _flag(int, "N", "default: 64"),
            "num_beams": _flag(int, "N", "more than 1 is beam search"),
            "temperature": _flag(float, "T", "0, the default, is greedy"),
            "top_k": _flag(int, "K", "sample among the K likeliest tokens"),
            "top_p": _flag(float, "P", "sample among the likeliest tokens that add up to P"),
            "seed": _flag(int, "N", "the same seed repeats a sample (default: 0)"),
        },
        lambda generation: dataclasses.asdict(generation) | {"ids": [int(token) for token in generation.ids]},
    ),
}
