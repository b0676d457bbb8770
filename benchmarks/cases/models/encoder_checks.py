"""What our layers must give before their time counts."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Workload, sized
from benchmarks.harness.jax_side import UNTUNED, judge_difference
from jax_ops import Ragged

TEXTS_AT_A_TIME = sized(16, 2)
TOLERANCE = 0.06
# For single tokens of a random model, which rounding moves further than it does a trained model's embeddings.
MEAN_COSINE, LEAST_COSINE = 0.95, 0.9


@functools.partial(jax.jit, compiler_options=UNTUNED)
def _twin(model: Any, hidden: Ragged) -> Ragged:
    return model.run_layers(hidden, implementation="reference")


def twin_layers(model: Any, x: np.ndarray, workload: Workload) -> np.ndarray:
    """The twins' result for `x[T, E]`.

    They take a few texts at a time, because they pad, and one layer at a time, so that each kind is compiled once.
    """
    from flax import nnx

    texts = np.split(x, np.cumsum(workload.lengths)[:-1])
    count = min(len(texts), TEXTS_AT_A_TIME)
    texts += [x[:0]] * (-len(texts) % count)
    groups = [texts[start : start + count] for start in range(0, len(texts), count)]
    tokens = [sum(map(len, group)) for group in groups]
    batches = [Ragged.from_list(group, max(tokens), max_len=workload.max_len) for group in groups]
    one_layer = jax.tree.map(lambda weight: weight, model)
    for layer in model.layers:
        one_layer.layers = nnx.List([layer])
        batches = [_twin(one_layer, batch) for batch in batches]
    return np.concatenate([np.asarray(batch.values)[:size] for batch, size in zip(batches, tokens, strict=True)])


def check_difference(actual: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    return judge_difference(float(abs(actual - expected).max() / abs(expected).max()), TOLERANCE)


def check_cosines(actual: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    """For float8, whose rounding is too coarse for a bound on the largest difference."""
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    cosines = (actual * expected).sum(-1) / (np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1))
    mean, least = float(cosines.mean()), float(cosines.min())
    if mean >= MEAN_COSINE and least >= LEAST_COSINE:
        return {"mean_cosine": round(mean, 4), "least_cosine": round(least, 4)}
    found = f"the tokens' cosines to bfloat16 have a mean of {mean:.4f} and a least of {least:.4f}"
    return {"error": f"{found}; {MEAN_COSINE} and {LEAST_COSINE} are needed"}
