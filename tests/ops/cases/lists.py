import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec


def softmax(x, axis):
    return np.nan_to_num(
        (weights := np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))) / weights.sum(axis, keepdims=True)
    )


def cat_direct_oracle(buffers, news, lengths, axis=-1):
    buffers = [buffer.copy() for buffer in buffers]
    for buffer, new, length in zip(buffers, news, lengths, strict=True):
        buffer.swapaxes(0, axis)[length : length + new.shape[axis]] = new.swapaxes(0, axis)
    return buffers, lengths + np.int32([new.shape[axis] for new in news])


def attention_oracle(qs, ks, vs, masks=None, *, group=1, scale=None):
    def attend(q, k, v, mask):
        hidden = np.zeros((q.shape[1], k.shape[1]), bool) if mask is None else mask != 0
        k, v = (np.repeat(x[:, ~hidden.all(0)], group, axis=0) for x in (k, v))
        scores = q @ k.swapaxes(1, 2) * (q.shape[2] ** -0.5 if scale is None else scale)
        return softmax(np.where(hidden[:, ~hidden.all(0)], -np.inf, scores), -1) @ v

    return list(map(attend, qs, ks, vs, masks or [None] * len(qs)))


def arrays(d, *shapes, **how):
    return [d.floats(*shape, **how) for shape in shapes]


def split(*shape, **how):
    return lambda d: Args(d.floats(*shape), **how)


def cat(count, *shape, **how):
    return lambda d: Args(arrays(d, *[shape] * count), **how)


def cat_direct(*members, axis=-1):
    """A member is (the buffer's shape, how much is added, its length). The unused part of a buffer is NaN."""

    def case(d):
        buffers = arrays(d, *(shape for shape, _, _ in members))
        news = arrays(d, *((*shape[:axis], added, *shape[axis:][1:]) for shape, added, _ in members))
        lengths = np.int32([length for _, _, length in members])
        for buffer, length in zip(buffers, lengths, strict=True):
            buffer.swapaxes(0, axis)[length:] = np.nan
        return Args(buffers, news, lengths, axis=axis)

    return case


def matmul_spec(op, transposed):
    def products(*members, alpha=()):
        """A member is (*leading axes, n, m, k)."""

        def case(d):
            xs = arrays(d, *(member[:-1] for member in members))
            ys = arrays(d, *((*lead, *((k, m) if transposed else (m, k))) for *lead, _, m, k in members))
            return Args(xs, ys, *alpha)

        return case

    return Spec(
        op,
        lambda xs, ys, alpha=1: [
            alpha * x @ (y.swapaxes(-1, -2) if transposed else y) for x, y in zip(xs, ys, strict=True)
        ],
        cases={
            "mixed ranks": products((2, 3, 5, 4), (7, 8, 2), alpha=[np.array(-0.5, np.float32)]),
            "aligned": products((2, 65, 264, 136), (64, 64, 128), (3, 1, 128, 8), (130, 8, 520)),
            "unaligned": products((2, 63, 257, 129), (33, 64, 127), (2, 1, 77, 64), (1, 1, 1), (1030, 3, 5), alpha=[3]),
            "empty": products((0, 4, 4), (3, 0, 5), (2, 2, 0), (0, 2, 2, 2)),
        },
        wrong_types={
            r"ys\[1\] must have shape .* m = 5, got \(4, 4\)": lambda d: Args(
                arrays(d, (4, 4), (4, 5)), arrays(d, (4, 4), (4, 4))
            ),
            "ys must have 2 members, got 1": lambda d: Args(arrays(d, (4, 4), (4, 4)), arrays(d, (4, 4))),
            r"with \.\.\. = \(2,\)": lambda d: Args(arrays(d, (2, 4, 4)), arrays(d, (4, 4))),
        },
    )


def extreme_scores(d):
    xs = arrays(d, (4, 70), (3, 300))
    xs[0][0], xs[0][1, ::2], xs[1][0, :290] = -np.inf, -np.inf, -np.inf
    xs[1][1:] += d.array([[-6e4], [1e4]])
    return Args(xs)


def attention(*members, **how):
    """A member is (G, Lq, Lk, D, Dv, kind of mask). Keys that no query sees are NaN."""

    def member(d, heads, queries, keys, size, value_size, kind):
        q = d.floats(heads * how.get("group", 1), queries, size)
        k, v = arrays(d, (heads, keys, size), (heads, keys, value_size))
        if kind is None:
            return q, k, v, None
        if kind == "causal":
            mask = np.arange(keys) > np.arange(keys - queries, keys)[:, None]
        else:
            mask = (d.rng.random((queries, keys)) < 0.3) | (np.arange(keys) % 150 >= 0.4 * min(keys, 150))
        k[:, mask.all(0)] = v[:, mask.all(0)] = np.nan
        return q, k, v, d.array(mask) if kind == "float" else mask

    return lambda d: Args(*map(list, zip(*(member(d, *sizes) for sizes in members), strict=True)), **how)


def level_scores(d):
    """Every score lies within a few units of -1e5 or 1e4, and is exact in float32."""
    qs, ks = np.zeros((2, 2, 1, 70, 32))
    qs[..., 0], ks[..., 0], qs[..., 1], ks[..., 1] = 250, [[[-400]], [[40]]], 1, d.ints(4, 70)
    return Args(list(d.array(qs)), list(d.array(ks)), arrays(d, *[(1, 70, 32)] * 2), scale=1)


MOVED = ("float32", "bfloat16")

SPECS = [
    Spec(
        jax_ops.split_batch,
        lambda x, axis=-1: np.split(x, x.shape[axis], axis),
        dtypes=MOVED,
        cases={
            "middle axis": split(2, 3, 8, axis=1),
            "last axis": split(2, 67, 70),
            "few columns": split(1500, 3),
            "some columns": split(300, 13),
            "first axis": split(2, 9001, axis=0),
            "bytes": lambda d: Args(d.ints(100, 5, 2, 3).astype(np.int8), axis=-2),
            "empty slices": split(0, 2),
        },
        wrong_types={
            r"x must have an axis 2, got shape \(3, 4\)": split(3, 4, axis=2),
            "axis must be an integer, got 0.5": split(3, 4, axis=0.5),
        },
    ),
    Spec(
        jax_ops.cat_batch,
        lambda xs, axis=-1: np.concatenate(xs, axis),
        dtypes=MOVED,
        cases={
            "middle axis": cat(3, 2, 1, 8, axis=-2),
            "last axis": cat(70, 2, 67, 1),
            "few columns": cat(3, 1500, 1),
            "some columns": cat(13, 300, 1),
            "first axis": cat(2, 1, 9001, axis=0),
            "bools": lambda d: Args(list(d.ints(2, 3, 5, 1) == 0)),
        },
        wrong_types={
            r"xs\[0\] must have shape \[\*outer, 1, \*inner\].* got \(3, 2\)": cat(2, 3, 2),
            r"xs\[1\] must have shape .* got \(4, 1\)": lambda d: Args(arrays(d, (3, 1), (4, 1))),
            "xs must have a member": cat(0),
            "xs must be a list of arrays": split(3, 1),
        },
    ),
    Spec(
        jax_ops.cat_direct_batch,
        cat_direct_oracle,
        dtypes=MOVED,
        cases={
            "mixed ranks": cat_direct(((2, 5, 8), 2, 3), ((3, 4), 1, 2), axis=1),
            "caches": cat_direct(((4, 90, 64), 70, 11), ((2, 8, 64), 1, 7), ((2, 8, 3), 0, 8), axis=-2),
            "last axis": cat_direct(((3, 32), 8, 8), ((3, 32), 8, 3), ((7,), 7, 0), ((0, 3), 1, 1)),
        },
        wrong_values={
            r"news\[1\], written from its length on, passes": cat_direct(((2, 4), 1, 3), ((2, 4), 3, 2)),
            r"news\[0\], written from its length on, passes": cat_direct(((4, 8), 2, 2**31 - 1), axis=0),
            "lengths must not be negative, got -1": cat_direct(((2, 4), 2, -1)),
        },
        wrong_types={
            r"news\[0\] must have shape": lambda d: Args(arrays(d, (2, 4)), arrays(d, (3, 1)), np.int32([0])),
            "lengths must have shape .* N = 1": lambda d: Args(arrays(d, (4,)), arrays(d, (1,)), np.int32([0, 0])),
            r"buffers\[1\] must be bfloat16": lambda d: Args(
                *[[d.floats(4), np.ones(4, np.float32)]] * 2, np.int32([0, 0])
            ),
        },
    ),
    Spec(
        jax_ops.mul_batch,
        lambda xs, v=1: [x * v for x in xs],
        cases={
            "traced factor": lambda d: Args(arrays(d, (3, 5), (), (2, 1, 4)), np.array(0.3, np.float32)),
            "sizes": lambda d: Args(arrays(d, (8192,), (3, 11_003), (0, 3), (7,), (4097,)), -2),
        },
        wrong_types={
            r"xs\[1\] must be bfloat16 like the other arrays, got float32": lambda d: Args(
                [d.floats(2), np.ones(2, np.float32)]
            ),
            "v must be a real number, got 'two'": lambda d: Args([d.floats(2)], "two"),
            r"v must have shape \[\], got \(2,\)": lambda d: Args([d.floats(2)], d.floats(2)),
            r"xs\[1\] must be an array, got None": lambda d: Args([d.floats(2), None]),
        },
    ),
    matmul_spec(jax_ops.matmul_batch, transposed=False),
    matmul_spec(jax_ops.matmul_transb_batch, transposed=True),
    Spec(
        jax_ops.softmax_batch,
        lambda xs, axis=-1: [softmax(x, axis) for x in xs],
        cases={
            "mixed ranks": lambda d: Args(arrays(d, (2, 5, 3), (4, 6)), axis=1),
            "rows": lambda d: Args(
                arrays(d, (300, 7), (9, 32), (9, 33), (11, 1023), (3, 2048), (0, 4), (4, 0), scale=3)
            ),
            "long rows": lambda d: Args(arrays(d, (3, 8191), (2, 16_384), (20_001,))),
            "columns": lambda d: Args(arrays(d, (2, 33, 70), (600, 37), (3, 5000, 2), (2, 1, 3), scale=3), axis=-2),
            "extreme scores": extreme_scores,
        },
        wrong_types={r"xs\[1\] must have an axis -2": lambda d: Args(arrays(d, (2, 2), (2,)), axis=-2)},
    ),
    Spec(
        jax_ops.attention_batch,
        attention_oracle,
        tolerance=5e-6,
        has_kernel=lambda platform, arrays: platform == "cpu" or max(x.shape[-1] for x in arrays if x.ndim == 3) <= 128,
        cases={
            "grouped": attention((2, 3, 7, 8, 4, "bool"), (1, 2, 2, 16, 16, None), group=2),
            "decoding": attention((2, 1, 200, 128, 128, None), (1, 1, 333, 128, 128, "float"), group=4),
            "small heads": attention(
                (2, 65, 129, 64, 64, "causal"), (1, 33, 63, 32, 32, None), (1, 7, 9, 7, 33, "bool"), scale=-0.2
            ),
            "large heads": attention((1, 50, 40, 128, 72, "causal"), (2, 23, 260, 99, 127, "bool"), group=3),
            "huge head": attention((1, 5, 9, 160, 130, None)),
            "empty": attention((1, 3, 0, 32, 32, "bool"), (1, 0, 3, 32, 32, None), (0, 2, 2, 32, 32, None)),
            "level scores": level_scores,
        },
        wrong_types={
            r"qs\[0\] must have 4 heads, group = 2 .* got 2": lambda d: Args(*[arrays(d, (2, 3, 8))] * 3, group=2),
            "group must be at least 1": lambda d: Args(*[arrays(d, (2, 3, 8))] * 3, group=0),
            r"masks\[0\] must be bfloat16 or bool, got int32": lambda d: Args(
                *[arrays(d, (2, 3, 8))] * 3, [d.ints(2, 3, 3)]
            ),
            r"masks\[0\] must have shape \[Lq, Lk\]": lambda d: Args(*[arrays(d, (2, 3, 8))] * 3, arrays(d, (3, 4))),
        },
    ),
]
