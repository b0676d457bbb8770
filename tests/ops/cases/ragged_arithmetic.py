import math

import numpy as np

import jax_ops
from jax_ops import Ragged
from tests.ops.spec import Args, Spec, offsets

MANY = [1, 0, 2] * 22_000


def ragged(d, lengths, *row_shape, max_len=None, **how):
    longest = max(lengths, default=0) if max_len is None else max_len
    return Ragged(d.packed(lengths, *row_shape, **how), offsets(lengths), longest)


def like(x, values):
    values[x.offsets[-1] :] = 0
    return values, x.offsets


def softmax(scores, lengths):
    out = np.zeros(scores.shape)
    for b, n in enumerate(lengths):
        weights = np.exp(scores[b, :, :n, :n] - scores[b, :, :n, :n].max(-1, keepdims=True, initial=-np.inf))
        out[b, :, :n, :n] = np.nan_to_num(weights / weights.sum(-1, keepdims=True))
    return out


def running_sizes(sizes, extra_elements=0):
    counts = [math.prod(np.atleast_1d(row).tolist()) for row in sizes]
    return np.cumsum([0, *counts, *[0] * extra_elements])


def corners(lengths, heads, width, **how):
    def case(d):
        scores, padding = (
            d.floats(len(lengths), heads, width, width, **how),
            np.arange(width) >= np.int32(lengths)[:, None],
        )
        return Args(
            np.where(padding[:, None, :, None] | padding[:, None, None], d.array(np.nan), scores), np.int32(lengths)
        )

    return case


def extreme_scores(d):
    levels = np.array([-6e4 if d.dtype == np.float16 else -1e5, 1e4, -np.inf, 0])[:, None]
    scores = levels + d.ints(4, 4, 4)
    scores[3, 1] = -np.inf
    return Args(d.array(scores[None, None]), np.int32([4]))


def adding(lengths, *row_shape):
    return lambda d: Args(ragged(d, lengths, *row_shape), ragged(d, lengths, *row_shape))


SPECS = [
    Spec(
        jax_ops.nested_add,
        lambda x, y: like(x, x.values + y.values),
        unread=(3,),
        cases={
            "heads": adding([3, 0, 2], 2, 8),
            "unaligned rows": adding([2], 770),
            "wide rows": adding([1, 1], 16384),
            "many sequences": adding(MANY),
        },
        wrong_values={
            "y.offsets must equal x.offsets, but differs where it holds 2": lambda d: Args(
                ragged(d, [1, 2], 8), ragged(d, [2, 1], 8)
            )
        },
        wrong_types={r"y.offsets must have the shape \(2,\)": lambda d: Args(ragged(d, [2], 8), ragged(d, [1, 1], 8))},
    ),
    Spec(
        jax_ops.nested_softmax,
        softmax,
        cases={
            "odd width": corners([7, 0, 3, 1], 2, 7),
            "aligned": corners([64, 17, 63], 1, 72, scale=4),
            "half a warp to a row": corners([200, 130], 1, 203),
            "ends past the registers": corners([255], 1, 255),
            "past the registers": corners([1035], 1, 1045),
            "extreme scores": extreme_scores,
            "many sequences": corners(MANY, 1, 2),
            "no sequences": corners([], 2, 3),
        },
        wrong_values={"lengths holds 900, but must lie between 0 and S = 8": corners([900, -3], 1, 8)},
        wrong_types={r"scores must have shape \[B, H, S, S\]": lambda d: Args(d.floats(1, 1, 2, 3), [2])},
    ),
    Spec(
        jax_ops.batch_offsets,
        running_sizes,
        dtypes=("float32",),
        cases={
            "products": lambda d: Args(d.ints(9, 37, 3), 2),
            "many sequences": lambda d: Args(np.int32(MANY)),
            "up to the largest int32": lambda d: Args(np.int32([[2**30, 2**30, 0], [2**30, 1, 1], [2**30 - 1, 1, 1]])),
            "no sequences": lambda d: Args(np.int32([]), 2),
        },
        wrong_values={
            "sizes must not be negative, got -2": lambda d: Args(np.int32([1, -2])),
            "passes int32 at row 1": lambda d: Args(np.int32([2**30] * 5)),
            "passes int32 at row 0": lambda d: Args(np.int32([[2**16, 2**16]])),
        },
        wrong_types={
            r"sizes must have shape \[B\] or \[B, r\]": lambda d: Args(d.ints(3, 1, 1, 1)),
            "extra_elements must not be negative": lambda d: Args(d.ints(3, 4), -1),
        },
    ),
    Spec(
        jax_ops.nested_to_mask,
        lambda x, length=None: np.arange(length or x.max_len) >= np.diff(x.offsets)[:, None],
        unread=(0,),
        dtypes=("float32",),
        cases={
            "odd width": lambda d: Args(Ragged(d.ints(9, 12), offsets([3, 0, 7]), 7)),
            "longer": lambda d: Args(ragged(d, [17, 2100, 16]), 2112),
            "many sequences": lambda d: Args(ragged(d, MANY)),
            "no sequences": lambda d: Args(ragged(d, []), 4),
        },
        wrong_values={
            "length 5, longer than length = 4": lambda d: Args(ragged(d, [5]), 4),
            "length 5, longer than max_len = 3": lambda d: Args(ragged(d, [5], max_len=3), 8),
        },
        wrong_types={"x must be a Ragged": lambda d: Args(d.floats(3))},
    ),
]
