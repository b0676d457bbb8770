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


def packed(lengths, row_shape, *args, **kwargs):
    return lambda d: Args(d.packed(lengths, *row_shape), offsets(lengths), *args, **kwargs)


def padded(lengths, length, row_shape, total):
    return lambda d: Args(d.padded(lengths, length, *row_shape), offsets(lengths), total)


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
]
