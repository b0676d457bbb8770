import itertools

import numpy as np

from jax_ops.ops.pooling import pool_sequences
from tests.ops.spec import Args, Spec, offsets


def pool(values, cuts, maximum=False):
    reduce = np.max if maximum else np.mean
    rows = [reduce(values[a:b], axis=0) if b > a else np.zeros(values.shape[1]) for a, b in itertools.pairwise(cuts)]
    return np.reshape(rows, (len(rows), values.shape[1]))


def packed(lengths, width, **options):
    return lambda d: Args(d.packed(lengths, width, shift=-3), offsets(lengths), **options)


SPECS = [
    Spec(
        pool_sequences,
        pool,
        cases={
            "mean": packed([3, 0, 15, 16, 17, 1], 7),
            "maximum": packed([3, 0, 15, 16, 17, 1], 7, maximum=True),
            "long and wide": packed([512, 33], 312),
            "no sequences": packed([], 7),
            "many sequences": packed([1, 0, 2] * 22_000, 1),
        },
        wrong_values={"past the 4 packed rows": lambda d: Args(d.floats(4, 7), offsets([2, 3]))},
    )
]
