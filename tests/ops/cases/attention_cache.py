import numpy as np

import jax_ops
from tests.ops.cases.ragged_padding import MANY
from tests.ops.spec import Args, Spec


def append(cache, new, lengths):
    cache = cache.copy()
    for b, start in enumerate(lengths):
        cache[b, start : start + new.shape[1]] = new[b]
    return cache


def appending(lengths, capacity, count, *row_shape):
    batch = len(lengths)
    return lambda d: Args(d.floats(batch, capacity, *row_shape), d.floats(batch, count, *row_shape), np.int32(lengths))


SPECS = [
    Spec(
        jax_ops.kv_append,
        append,
        dtypes=("float32", "bfloat16"),
        cases={
            "several rows": appending([0, 4, 2], 6, 2, 2, 8),
            "unaligned rows": appending([1, 0], 3, 1, 1, 7),
            "many sequences": appending(MANY, 3, 1, 1, 2),
            "no new rows": appending([3], 3, 0, 1, 4),
        },
        wrong_values={
            "lengths holds 5, so 2 new rows pass the cache's capacity of 6": appending([0, 5], 6, 2, 1, 8),
            "lengths must not be negative, got -1": appending([-1], 6, 2, 1, 8),
        },
    ),
]
