import itertools

import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec, offsets

MANY = [1, 0, 2] * 22_000  # more sequences than gridDim.y can count


def to_padded(values, cuts, max_length, padding_value=0):
    padded = np.full((len(cuts) - 1, max_length, *values.shape[1:]), padding_value, values.dtype)
    for row, (start, end) in zip(padded, itertools.pairwise(cuts), strict=True):
        row[: end - start] = values[start:end][:max_length]
    return padded


def to_jagged(padded, cuts, total_length):
    values = np.zeros((total_length, *padded.shape[2:]), padded.dtype)
    for row, (start, end) in zip(padded, itertools.pairwise(cuts), strict=True):
        values[start:end] = row[: end - start]
    return values


def unpack_logits(logits, cuts, max_seq_len, fill):
    return tuple(to_padded(side, cuts, max_seq_len, fill) for side in logits.T)


def append(cache, new, lengths):
    cache = cache.copy()
    for b, start in enumerate(lengths):
        cache[b, start : start + new.shape[1]] = new[b]
    return cache


def packed(lengths, row_shape, *args, **kwargs):
    return lambda d: Args(d.packed(lengths, *row_shape), offsets(lengths), *args, **kwargs)


def padded(lengths, length, row_shape, total):
    return lambda d: Args(d.padded(lengths, length, *row_shape), offsets(lengths), total)


def appending(lengths, capacity, count, *row_shape):
    batch = len(lengths)
    return lambda d: Args(d.floats(batch, capacity, *row_shape), d.floats(batch, count, *row_shape), np.int32(lengths))


SPECS = [
    Spec(
        jax_ops.jagged_to_padded_dense,
        to_padded,
        dtypes=("float32", "bfloat16"),
        cases={
            "cut and padded": packed([3, 0, 7, 1], (2, 8), 5, -2.5),
            "unaligned rows": packed([2, 4], (7,), 4),
            "wide rows": packed([2, 1], (1544,), 3, 1),
            "many sequences": packed(MANY, (), 2),
            "bytes": lambda d: Args(d.ints(99, 6, 3).astype(np.int8), offsets([4, 2]), 5, -1),
            "no sequences": packed([], (4,), 3),
            "no rows": lambda d: Args(d.floats(0, 4), offsets([0, 0]), 3, 7),
        },
        wrong_values={
            "offsets must not decrease, but falls to -9": lambda d: Args(d.floats(5, 2), np.int32([0, 4, -9]), 4),
            "offsets reaches 99999, past the 5 packed rows": lambda d: Args(d.floats(5, 2), np.int32([0, 99999]), 9),
            "offsets must start at 0, got 1": lambda d: Args(d.floats(5, 2), np.int32([1, 2]), 4),
        },
        wrong_types={
            r"offsets must have shape \[B\+1\], got \(0,\)": lambda d: Args(d.floats(5), np.int32([]), 4),
            "max_length must not be negative, got -1": packed([1], (), -1),
        },
    ),
    Spec(
        jax_ops.padded_dense_to_jagged,
        to_jagged,
        dtypes=("float32", "bfloat16"),
        cases={
            "spare rows": padded([3, 0, 5, 1], 5, (2, 8), 12),
            "unaligned rows": padded([2, 4], 4, (7,), 6),
            "many sequences": padded(MANY, 2, (), sum(MANY)),
            "no sequences": padded([], 3, (4,), 2),
        },
        wrong_values={
            "offsets reaches 6, past total_length = 5": padded([2, 4], 4, (3,), 5),
            "length 9, longer than S = 4": lambda d: Args(d.floats(2, 4), offsets([1, 9]), 10),
        },
    ),
    Spec(
        jax_ops.bert_unpack_start_end_logits,
        unpack_logits,
        dtypes=("float32", "float16"),
        cases={"ragged": packed([3, 0, 6], (2,), 6, fill=-8.0), "many sequences": packed(MANY, (2,), 3, fill=0)},
        wrong_values={"length 6, longer than max_seq_len = 5": packed([6], (2,), 5)},
        wrong_types={r"logits must have shape \[T, 2\]": packed([6], (3,), 6)},
    ),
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
