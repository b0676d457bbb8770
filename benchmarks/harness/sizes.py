"""The sizes that all sides of a case share."""

import json
import os
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

SMOKE = "BENCHMARKS_SMOKE" in os.environ


def sized(real: T, tiny: T) -> T:
    """`tiny` in a smoke run, which only shows that the code works, and `real` otherwise."""
    return tiny if SMOKE else real


class Workload(NamedTuple):
    lengths: list[int]
    max_len: int


class Encoder(NamedTuple):
    depth: int
    hidden: int
    heads: int


def log_normal(count: int, median: int, sigma: float, most: int, *, seed: int) -> list[int]:
    lengths = np.random.RandomState(seed).lognormal(np.log(median), sigma, count)  # a stream that NumPy never changes
    return lengths.round().clip(1, most).astype(int).tolist()


def _workload(lengths: list[int], max_len: int) -> Workload:
    return sized(Workload(lengths, max_len), Workload([1 + length % 16 for length in lengths[:3]], 16))


WORKLOADS = {
    name: _workload(**fields)
    for name, fields in json.loads((Path(__file__).parents[1] / "workloads.json").read_text()).items()
}
TEXTS = {name: workload for name, workload in WORKLOADS.items() if name != "decode"}
SHORT_AND_LONG = {
    "short": _workload(log_normal(600, 24, 0.5, 128, seed=2), 128),
    "long": _workload(log_normal(110, 120, 0.8, 512, seed=5), 512),
}
SMALL_CALLS = {
    "few": _workload([61, 143, 38, 97, 212, 54, 76, 29, 118, 83, 45, 112], 256),
    "one": _workload([24], 32),
}
ENCODERS = {
    "bert-base": sized(Encoder(12, 768, 12), Encoder(2, 128, 2)),
    "minilm": sized(Encoder(6, 384, 12), Encoder(1, 64, 2)),
}
BERT_VOCABULARY = sized(30522, 99)
TOKENS = sized(16384, 16)  # rows in the add-norm and linear cases
ATTENTION_HEADS = sized(12, 2)
DECODE_HEADS = {"h32kv8d128": (32, 8, 128), "h12kv12d64": (12, 12, 64)}  # query heads, key/value heads, head size
GPT2 = sized(Encoder(12, 768, 12), Encoder(2, 64, 2))
GPT2_VOCABULARY = sized(50257, 99)
GENERATION_BATCHES = (1, 64)
PROMPT_TOKENS, FEW_NEW_TOKENS, MANY_NEW_TOKENS = sized((64, 8, 136), (4, 2, 6))  # the difference gives a step's time
