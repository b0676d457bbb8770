"""From strings to NumPy, a text to a call, as a search service embeds: from one thread, and from many at once."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import checkpoint, corpus
from benchmarks.harness import Row, Timer, sized
from benchmarks.harness.sizes import SHORT_AND_LONG, SMALL_CALLS

THREADS = sized(32, 3)
TEXTS_OF_A_THREAD = sized(16, 2)  # in one run
TOLERANCE = 0.05


def rows() -> Iterator[Row]:
    yield Row("embed/minilm/one/jax_ops", _embeds, 1, SMALL_CALLS["one"].lengths)
    yield Row("embed/minilm/threads/jax_ops", _embeds, THREADS, SHORT_AND_LONG["short"].lengths)


def _load(model: str) -> Any:
    import jax_ops

    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write(model, Path(folder))
        return jax_ops.load(folder)


def _embeds(threads: int, lengths: list[int]) -> Timer:
    """The wall-clock time over the number of texts. Each thread waits for a result before its next call."""
    model, texts = _load("minilm"), corpus.texts(lengths, threads * TEXTS_OF_A_THREAD)
    shares = [texts[start : start + TEXTS_OF_A_THREAD] for start in range(0, len(texts), TEXTS_OF_A_THREAD)]
    spread = map if threads == 1 else ThreadPoolExecutor(threads).map

    def run(times: int) -> list[list[np.ndarray]]:
        return list(spread(lambda share: [model.embed(text) for text in share * times], shares))

    for count in range(2, threads + 1):  # compiles the batches that the callers may come to share
        model.embed(texts[:count])
    run(2)
    actual, expected = np.concatenate(run(1)), model.embed(texts)
    difference = float(abs(actual - expected).max() / abs(expected).max())
    facts: dict[str, Any] = {"off_batch": round(difference, 4)}
    if not difference <= TOLERANCE:
        facts = {"error": f"differs from one call for all texts by {difference:.3g}; {TOLERANCE} is allowed"}
    return Timer(lambda: run, len(texts), facts=facts)
