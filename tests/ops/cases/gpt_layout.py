import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec

MANY = [1, 0, 2] * 22_000


def transpose(x, skip=None, length=None):
    out = np.zeros((x.shape[1], len(x) if length is None else length, *x.shape[2:]), x.dtype)
    for j, row in enumerate(out):
        column = x[0 if skip is None else skip[j] :, j][: len(row)]
        row[: len(column)] = column
    return out


def last_token(hidden, lengths):
    return np.array([row[n - 1] if n else np.zeros(row.shape[1]) for row, n in zip(hidden, lengths, strict=True)])


def tile(ids, lengths, beam_width, prompt_lengths=None):
    return [np.repeat(x[:, None], beam_width, 1) for x in (ids, lengths, prompt_lengths) if x is not None]


def sum_rows(x, lengths=None):
    return x.sum(1) if lengths is None else np.array([row[:n].sum(0) for row, n in zip(x, lengths, strict=True)])


def padded(lengths, length, width):
    return lambda d: Args(d.padded(lengths, length, width), np.int32(lengths))


SPECS = [
    Spec(
        jax_ops.transpose_axis01,
        transpose,
        dtypes=("float32", "bfloat16"),
        cases={
            "skipping": lambda d: Args(d.floats(5, 4, 8), np.int32([0, 3, 9, 2**31 - 1]), length=3),
            "plain": lambda d: Args(d.floats(3, 2, 2, 385)),
            "longer": lambda d: Args(d.floats(3, 2, 1), length=5),
            "many sequences of ids": lambda d: Args(d.ints(99, 3, len(MANY)), np.int32(MANY)),
            "no rows": lambda d: Args(d.floats(0, 2, 4), np.int32([0, 1]), length=2),
        },
        wrong_values={"skip must not be negative, got -2": lambda d: Args(d.floats(3, 2), np.int32([1, -2]))},
        wrong_types={r"x must have shape \[M, N, ...\], got \(3,\)": lambda d: Args(d.floats(3))},
    ),
    Spec(
        jax_ops.last_token_hidden_state,
        last_token,
        dtypes=("float32", "bfloat16"),
        cases={
            "ragged": padded([3, 0, 5], 5, 8),
            "unaligned rows": padded([1, 2], 2, 770),
            "many sequences": padded(MANY, 2, 1),
            "no tokens": padded([0], 0, 4),
        },
        wrong_values={"lengths holds 6, but must lie between 0 and S = 5": padded([6, -1], 5, 8)},
        wrong_types={r"lengths must have shape \[B\] with B = 2": lambda d: Args(d.floats(2, 3, 4), [1])},
    ),
    Spec(
        jax_ops.tile_gpt_inputs,
        tile,
        dtypes=("float32",),
        cases={
            "prompts": lambda d: Args(d.ints(99, 3, 8), d.ints(9, 3), 4, d.ints(5, 3)),
            "many sequences": lambda d: Args(d.ints(99, len(MANY), 3), np.int32(MANY), 2),
            "no tokens": lambda d: Args(d.ints(99, 2, 0), d.ints(1, 2), 3),
            "no beams": lambda d: Args(d.ints(99, 2, 3), d.ints(4, 2), 0),
        },
        wrong_types={"beam_width must be an integer, got 2.5": lambda d: Args(d.ints(9, 1, 2), [2], 2.5)},
    ),
    Spec(
        jax_ops.sum_length_dimension,
        sum_rows,
        cases={
            "ragged": padded([17, 0, 70, 15], 70, 136),
            "unaligned rows": lambda d: Args(d.floats(2, 300, 35)),
            "past float16": lambda d: Args(d.array(np.full((1, 4, 8), 6e4))),
            "many sequences": padded(MANY, 2, 1),
            "no tokens": lambda d: Args(d.floats(2, 0, 8)),
        },
        wrong_values={"lengths holds 900": padded([900, -1], 5, 8)},
        wrong_types={"x must be float32 or float16 or bfloat16, got int32": lambda d: Args(d.ints(9, 1, 2, 3))},
    ),
]
