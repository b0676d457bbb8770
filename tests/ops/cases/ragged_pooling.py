import itertools

import numpy as np

import jax_ops
from jax_ops import Ragged
from tests.ops.spec import Args, Spec, offsets

POOLS = {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0), "cls": lambda x: x[0], "last": lambda x: x[-1]}


def pool(x, mode="mean"):
    width = x.values.shape[1]
    rows = [POOLS[mode](x.values[a:b]) if b > a else np.zeros(width) for a, b in itertools.pairwise(x.offsets)]
    return np.reshape(rows, (len(rows), width))


def packed(lengths, width, *mode):
    return lambda d: Args(Ragged(d.packed(lengths, width, shift=-3), offsets(lengths), max(lengths, default=0)), *mode)


def of_four_rows(lengths, max_len, *mode):
    return lambda d: Args(Ragged(d.floats(4, 7), offsets(lengths), max_len), *mode)


SPECS = [
    Spec(
        jax_ops.nested_pool,
        pool,
        cases={
            **{mode: packed([3, 0, 15, 16, 17, 1, 0], 7, mode) for mode in POOLS},
            "long and wide": packed([512, 33], 312),
            "no sequences": packed([], 7),
            "many sequences": packed([1, 0, 2] * 22_000, 1),
        },
        wrong_values={
            "x.offsets reaches 5, past the 4 packed rows": of_four_rows([2, 3], 3),
            "x.offsets reaches 90": of_four_rows([2, 88], 88, "last"),
            "longer than max_len = 2": of_four_rows([1, 3], 2),
        },
        wrong_types={
            "mode must be one of 'mean', 'max', 'cls', 'last', got 'sum'": of_four_rows([4], 4, "sum"),
            "x must be a Ragged, got": lambda d: Args(d.floats(4, 7)),
            r"x must have shape \[T, E\]": lambda d: Args(Ragged(d.floats(4), offsets([4]), 4)),
        },
    )
]
