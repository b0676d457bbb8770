import functools

import numpy as np

import jax_ops
from jax_ops.ops.attention.decode import step_attention
from jax_ops.ops.linear.step import step_linear
from tests.ops.attention.attention_oracle import attention_oracle
from tests.ops.cases.attention import EVERY_TABLE, slopes, tables, wrong_variants
from tests.ops.cases.attention_cache import GARBAGE, append_paged, shuffled_table
from tests.ops.cases.linear import ACTIVATIONS
from tests.ops.cases.norm import layer_norm, rms_norm
from tests.ops.spec import Args, Spec, offsets


def decode_oracle(q, k_cache, v_cache, lengths, **how):
    real = np.arange(k_cache.shape[1]) < lengths[:, None]
    return attention_oracle(q, k_cache[real], v_cache[real], np.arange(len(q) + 1), offsets(lengths), **how)


def paged_oracle(q, k_pages, v_pages, page_table, lengths, **how):
    rows, tokens = np.nonzero(np.arange(lengths.max(initial=0)) < lengths[:, None])
    seen = tokens >= lengths[rows] - 1 - how.get("local_window_size", np.inf)
    columns, places = np.divmod(tokens[seen], k_pages.shape[1])
    k, v = np.zeros((2, len(tokens), *k_pages.shape[2:]))
    k[seen], v[seen] = (pages[page_table[rows[seen], columns], places] for pages in (k_pages, v_pages))
    return attention_oracle(q, k, v, np.arange(len(q) + 1), offsets(lengths), **how)


def step_oracle(qkv, k_pages, v_pages, page_table, lengths, rotation=None, **how):
    q, k, v = np.split(qkv, [-2 * k_pages.shape[2], -k_pages.shape[2]], axis=1)
    if rotation is not None:
        turn, half = rotation[:, :1] + 1j * rotation[:, 1:], qkv.shape[2] // 2
        q, k = ((x[..., :half] + 1j * x[..., half:]) * turn for x in (q, k))
        q, k = (np.concatenate([x.real, x.imag], -1) for x in (q, k))
    live = lengths > 0
    k_pages = append_paged(k_pages, k[live], page_table[live], lengths[live] - 1)
    v_pages = append_paged(v_pages, v[live], page_table[live], lengths[live] - 1)
    return paged_oracle(q, k_pages, v_pages, page_table, lengths, **how), k_pages, v_pages


def cached(lengths, capacity, heads, kv_heads, size, alibi=False, radius=None, sinks=False, **how):
    def case(d):
        caches = (d.padded(lengths, capacity, kv_heads, size) for _ in range(2))
        q = d.floats(len(lengths), heads, size)
        return Args(q, *caches, np.int32(lengths), **how, **tables(d, heads, alibi, radius, sinks))

    return case


def pools(d, lengths, page_size, *token_shape, filled, window=None):
    """Keys, values and their table. Given the tokens `filled` in each row, all but those in its window are NaN."""
    table, count = shuffled_table(d, lengths, page_size)
    keys, values = d.floats(2, count, page_size, *token_shape)
    if filled is None:
        return keys, values, table
    unused = np.ones((count, page_size), bool)
    for row, length, end in zip(table, lengths, filled, strict=True):
        begin = 0 if window is None else max(0, length - 1 - window)
        tokens = np.arange(begin, end)
        unused[row[tokens // page_size], tokens % page_size] = False
        row[: begin // page_size] = GARBAGE[-1]
    keys[unused] = values[unused] = np.nan
    return keys, values, table


def paged(lengths, page_size, heads, kv_heads, size, alibi=False, radius=None, sinks=False, poisoned=True, **how):
    def case(d):
        filled, window = lengths if poisoned else None, how.get("local_window_size")
        pages = pools(d, lengths, page_size, kv_heads, size, filled=filled, window=window)
        q = d.floats(len(lengths), heads, size)
        return Args(q, *pages, np.int32(lengths), **how, **tables(d, heads, alibi, radius, sinks))

    return case


def paged_by(table, lengths, pages=4, page_size=3, input_heads=2):
    def case(d):
        keys, values = d.floats(2, pages, page_size, 1, 32)
        return Args(d.floats(len(lengths), input_heads, 32), keys, values, np.int32(table), np.int32(lengths))

    return case


def wrong_pages(case):
    return {
        "lengths holds 9000, but must lie between 0 and the table's capacity = 6": case(
            [[0, 1], [2, 2], [3, 3]], [9000, -5, 2]
        ),
        "page_table holds 2147483647, outside the 4 pages": case([[1, 2**31 - 1], [2, 7]], [4, 3]),
        "page_table holds -2147483648, outside the 4 pages": case([[-(2**31), 1], [2, 3]], [5, 4]),
    }


def turns(d, rows, size):
    angles = d.rng.uniform(0, 7, (rows, size // 2))
    return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)


def stepped(lengths, page_size, heads, kv_heads, size, alibi=False, rope=False, poisoned=True, **how):
    def case(d):
        qkv = d.floats(len(lengths), heads + 2 * kv_heads, size)
        filled = [length - 1 for length in lengths] if poisoned else None
        pages = pools(d, lengths, page_size, kv_heads, size, filled=filled, window=how.get("local_window_size"))
        rotation = turns(d, len(lengths), size) if rope else None
        return Args(qkv, *pages, np.int32(lengths), rotation=rotation, **how, **slopes(d, heads, alibi))

    return case


def level_scores(level):
    """Every score lies within a few units of `level`, and is exact in float32."""

    def case(d):
        q, k = np.zeros((1, 1, 32)), np.zeros((1, 300, 1, 32))
        q[..., 0], k[..., 0], q[..., 1], k[..., 1] = 250, level / 250, 1, d.ints(4, 300, 1)
        return Args(d.array(q), d.array(k), d.floats(1, 300, 1, 32), np.int32([300]), scale=1.0)

    return case


def linear_oracle(x, weight, bias, norm_weight, norm_bias, residual, activation, norm=None):
    if norm == "layer":
        x = layer_norm(x, norm_weight, norm_bias, 1e-5)
    elif norm == "rms":
        x = rms_norm(x, norm_weight, 1e-5)
    y = x @ weight.T + (0 if bias is None else bias)
    y = y if activation == "none" else ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def layer(rows, inner, columns, norm=None, activation="none", bias=True, residual=False, shift=0.0):
    def case(d):
        height = columns * (2 if "glu" in activation else 1)
        return Args(
            d.floats(rows, inner, shift=shift),
            d.floats(height, inner, scale=inner**-0.5),
            d.floats(height) if bias else None,
            norm=norm,
            norm_weight=d.floats(inner, scale=0.2, shift=1) if norm else None,
            norm_bias=d.floats(inner) if norm == "layer" and bias else None,
            residual=d.floats(rows, columns) if residual else None,
            activation=activation,
        )

    return case


TILE_EDGES = [1, 15, 16, 17, 0, 31, 33, 64, 65, 127, 129, 255, 256, 257, 513, 600]

SPECS = [
    Spec(
        jax_ops.decode_attention,
        decode_oracle,
        tolerance=5e-6,
        has_kernel=lambda platform, arrays: platform == "cpu" or arrays[0].shape[2] <= 512,
        cases={
            "grouped with alibi": cached([3, 0, 9], 9, 4, 2, 32, alibi=True),
            "variants": cached([3, 0, 9], 9, 4, 2, 8, local_window_size=5, softcap=2, **EVERY_TABLE),
            "tile edges, head size 32": cached(TILE_EDGES, 600, 3, 3, 32, alibi=True, scale=-0.2),
            "tile edges, head size 64": cached(TILE_EDGES, 600, 9, 3, 64),
            "tile edges, head size 128": cached(TILE_EDGES, 600, 8, 1, 128),
            "a group of 19": cached([300, 40], 300, 38, 2, 64, alibi=True),
            "long splits": cached([17_000], 17_001, 2, 1, 32),
            "odd head size": cached([5, 290], 300, 2, 1, 7),
            "large head size": cached([70, 260], 260, 8, 1, 512),
            "larger head size": cached([3], 4, 1, 1, 520),
            "scores near -1e5": level_scores(-1e5),
            "scores near 1e4": level_scores(1e4),
            "many sequences": cached([1, 0, 2] * 22_000, 2, 1, 1, 32),
            "no capacity": cached([0], 0, 1, 1, 64),
            "no sequences": cached([], 4, 1, 1, 64),
        },
        transformed=("grouped with alibi", "variants"),
        wrong_values={
            "lengths holds 9000, but must lie between 0 and the cache's capacity = 300": cached(
                [9000, -5, 2], 300, 1, 1, 64
            )
        },
        wrong_types={
            "the 3 query heads must be a multiple of the key/value heads, got 2": cached([1], 1, 3, 2, 8),
            **wrong_variants(functools.partial(cached, [1], 1, 2, 1, 8)),
        },
    ),
    Spec(
        jax_ops.paged_attention,
        paged_oracle,
        tolerance=5e-6,
        has_kernel=lambda platform, arrays: platform == "cpu" or arrays[0].shape[2] <= 512,
        cases={
            "grouped with alibi": paged([3, 0, 9], 4, 4, 2, 32, alibi=True, poisoned=False),
            "variants": paged([3, 0, 9], 3, 4, 2, 8, poisoned=False, local_window_size=5, softcap=2, **EVERY_TABLE),
            "page edges, head size 32": paged(TILE_EDGES, 16, 3, 3, 32, alibi=True, scale=-0.2),
            "odd pages, head size 64": paged(TILE_EDGES, 7, 9, 3, 64),
            "page edges, head size 128": paged(TILE_EDGES, 16, 8, 1, 128),
            "pages longer than a split": paged([299, 300, 301, 700], 300, 2, 1, 256),
            "pages of one token": paged([5, 290], 1, 2, 1, 40),
            "a window of two splits": paged(
                [600, 301, 302, 316, 317, 5], 16, 18, 2, 96, local_window_size=300, softcap=2, **EVERY_TABLE
            ),
            "a window of one key": paged([1, 5, 6, 0], 5, 2, 1, 64, local_window_size=0),
            "long splits": paged([17_000], 16, 2, 1, 32),
            "odd head size": paged([5, 290], 13, 2, 1, 7),
            "larger head size": paged([3], 2, 1, 1, 520),
            "shared pages and a full table": paged_by([[2, 0, 1], [2, 0, 3], [2, 2, -1]], [9, 7, 5]),
            "many sequences": paged([1, 0, 2] * 22_000, 2, 1, 1, 32),
            "no pages": paged_by([[0]], [0], pages=0),
            "empty pages": paged_by([[0]], [0], page_size=0),
            "no columns": paged_by([[]], [0]),
            "no sequences": paged([], 4, 1, 1, 64),
        },
        transformed=("grouped with alibi", "variants"),
        wrong_values={
            **wrong_pages(paged_by),
            "page_table holds 0, outside the 0 pages": paged_by([[0]], [2], pages=0),
        },
        wrong_types={
            "the 3 query heads must be a multiple of the key/value heads, got 2": paged([1], 1, 3, 2, 8),
            r"page_table must have shape \[B, M\] with B = 2": paged_by([[0]], [1, 1]),
            **wrong_variants(functools.partial(paged, [1], 1, 2, 1, 8, poisoned=False)),
        },
    ),
    Spec(
        step_attention,
        step_oracle,
        tolerance=5e-6,
        cases={
            "grouped with rope": stepped([3, 0, 9], 4, 4, 2, 32, rope=True, poisoned=False),
            "page and split edges": stepped([1, 16, 17, 256, 257, 0, 513, 600], 16, 3, 3, 64, alibi=True),
            "padded head size": stepped([300, 17], 5, 2, 1, 96, rope=True),
            "a group of 9": stepped([300, 17], 16, 9, 1, 128, rope=True),
            "odd head size": stepped([5, 290], 1, 2, 1, 7),
            "window and softcap": stepped([3, 0, 9], 2, 4, 2, 32, rope=True, local_window_size=4, softcap=2),
            "a window of two splits": stepped([600, 301, 302, 5], 16, 2, 1, 64, local_window_size=300),
            "a shared prefix and a full table": paged_by([[2, 0], [2, 3], [2, 1]], [4, 6, 0], input_heads=4),
        },
        wrong_types={"softcap must be positive": stepped([1], 1, 2, 1, 8, softcap=-1)},
        wrong_values=wrong_pages(functools.partial(paged_by, input_heads=4)),
    ),
    Spec(
        step_linear,
        linear_oracle,
        tolerance=5e-6,
        has_kernel=lambda platform, arrays: platform == "cpu" or arrays[0].dtype.itemsize == 2,
        cases={
            "everything": layer(3, 40, 21, "layer", "gelu_tanh"),
            "one row": layer(1, 768, 100, "layer", "gelu", shift=30),
            "gated, wide tiles": layer(41, 1000, 1803, "rms", "swiglu", bias=False),
            "long rows": layer(9, 3336, 50, residual=True),
            "no norm, wide tiles": layer(64, 1544, 301, residual=True),
            "more tiles than fit": layer(64, 16, 3301, "layer", "relu"),
            "short rows": layer(20, 392, 33, residual=True),
            "layer norm without a bias": layer(3, 40, 21, "layer", "geglu", bias=False, shift=3),
            "one row, the widest that is normalised": layer(1, 4096, 70, "rms", "swiglu", bias=False),
            "one row, not in whole steps": layer(1, 1000, 33, "layer", shift=3),
            "one row, wider still": layer(1, 4104, 8, "rms"),
            "uneven splits": layer(16, 1736, 132, residual=True),
            "gated splits": layer(33, 584, 67, activation="geglu"),
            "two tiles of rows": layer(129, 712, 60, residual=True),
            "no splits, and the ring goes round": layer(32, 1544, 6401),
            "gated without a norm": layer(17, 64, 9, activation="swiglu"),
        },
        wrong_types={
            "a norm_bias goes with a layer norm": lambda d: Args(d.floats(1, 8), d.floats(8, 8), norm_bias=d.floats(8)),
            "a residual goes with neither": layer(1, 8, 8, activation="relu", residual=True),
            'norm must be "layer" or "rms"': lambda d: Args(d.floats(1, 8), d.floats(8, 8), norm_weight=d.floats(8)),
        },
    ),
]
