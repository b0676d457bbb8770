import numpy as np

import jax_ops
from jax_ops.ops.add_norm import dropout_add_norm
from tests.ops.spec import Args, Spec


def layer_norm(x, weight, bias=None, epsilon=1e-5):
    normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return normed * weight + (0 if bias is None else bias)


def rms_norm(x, weight, epsilon=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def after_residual(norm):
    def oracle(x, *args, residual=None, **how):
        return norm(x, *args, **how) if residual is None else (norm(x + residual, *args, **how), x + residual)

    return oracle


def rows(*shape, bias=False, residual=False, weights=None, shift=1, scale=1, **how):
    """Their mean is not 0, so that the two kinds of norm differ."""

    def case(d):
        parameters = (d.floats(shape[-1]).astype(weights or d.dtype) for _ in range(1 + bias))
        x = d.floats(*shape, shift=shift, scale=scale)
        return Args(x, *parameters, residual=d.floats(*shape) if residual else None, **how)

    return case


def add_norm(*shape, weights=None, **how):
    def case(d):
        weight, bias = (d.floats(shape[-1]).astype(weights or d.dtype) for _ in range(2))
        return Args(d.floats(*shape), d.floats(*shape), weight, bias, **how)

    return case


def dropout(x, row_seeds, rate):
    bits = row_seeds[..., None] + np.arange(x.shape[-1], dtype=np.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return x * (bits // 256 >= int(rate * 2**24)) / (1 - rate)


def dropped(*shape, rate=0.3, weights=None):
    def case(d):
        seeds = d.rng.integers(2**32, size=shape[:-1], dtype=np.uint32)
        return Args(*add_norm(*shape, weights=weights)(d).arrays, 1e-5, seeds, rate)

    return case


def add_norm_of(row, residual):
    return lambda d: Args(d.array([row]), d.array([residual]), d.floats(len(row)), d.floats(len(row)), 1e-12)


def embedding(width, *shape, **ids):
    def case(d):
        heights = {"token_ids": 50, "pos_ids": 20, "type_ids": 2}
        drawn = {name: np.array(ids[name]) if name in ids else d.ints(rows, *shape) for name, rows in heights.items()}
        return Args(
            *(d.floats(rows, width) for rows in heights.values()), d.floats(width), d.floats(width), *drawn.values()
        )

    return case


def embedding_oracle(tokens, positions, types, weight, bias, token_ids, pos_ids, type_ids):
    return layer_norm(tokens[token_ids] + positions[pos_ids] + types[type_ids], weight, bias)


# Between them, the two norms reach each width that a CUDA kernel is compiled for, forward and backward.
SPECS = [
    Spec(
        jax_ops.layer_norm,
        after_residual(layer_norm),
        handler="norm",
        cases={
            "two row axes": rows(3, 5, 64, bias=True, residual=True, epsilon=0.1),
            "width 1": rows(9, 1, bias=True),
            "width 7": rows(9, 7, residual=True),
            "width 312": rows(37, 312, bias=True, residual=True),
            "width 768": rows(9, 768),
            "width 770": rows(9, 770, bias=True),
            "width 2040": rows(600, 2040, bias=True, residual=True, weights=np.float32),
            "width 16384": rows(3, 16384),
            "large offset": lambda d: Args(d.array([1e4] * 8), d.floats(8), residual=d.array([0, 1, 2, 3] * 2)),
            "constant row": lambda d: Args(d.array([0.7] * 312), d.floats(312), d.floats(312), 1e-12),
            "near the end of float16": rows(2, 16, shift=6e4, scale=1e3),
            "no rows": rows(0, 8, residual=True),
        },
        backward=("width 312", "width 770", "width 2040"),
        wrong_types={
            r"weight must have shape \[E\] with E = 4, got \(5,\)": lambda d: Args(d.floats(2, 4), d.floats(5)),
            r"bias must have shape \[E\]": lambda d: Args(d.floats(2, 4), d.floats(4), d.floats(2, 4)),
            r"residual must have shape \[..., E\]": lambda d: Args(d.floats(2, 4), d.floats(4), residual=d.floats(4)),
            "epsilon must be finite and not negative, got -1.0": rows(4, epsilon=-1),
        },
    ),
    Spec(
        jax_ops.rms_norm,
        after_residual(rms_norm),
        handler="norm",
        dtypes=("float32", "bfloat16"),
        cases={
            "two row axes": rows(3, 5, 24, epsilon=0.1),
            "small values": rows(3, 8, shift=1e-3, scale=1e-3),
            "width 7": rows(9, 7, residual=True),
            "many short rows": rows(8501, 72, residual=True),
            "width 768": rows(9, 768, residual=True),
            "width 1000": rows(9, 1000, weights=np.float32),
            "width 4096": rows(3, 4096),
            "width 5120": rows(140, 5120, residual=True),
            "no rows": rows(0, 8),
        },
        backward=("width 7", "many short rows", "width 768", "width 1000", "width 4096", "width 5120", "no rows"),
        wrong_types={
            "epsilon must be static": rows(4, bias=True),
            "weight must be bfloat16 or float32, got float16": rows(2, 4, weights=np.float16),
        },
    ),
    Spec(
        jax_ops.bert_add_norm,
        lambda x, residual, *norm, **how: layer_norm(x + residual, *norm, **how),
        cases={
            "two row axes": add_norm(3, 5, 64, epsilon=1e-3),
            **{f"width {width}": add_norm(9, width) for width in (1, 7, 312, 768, 770, 1000, 2056, 16384)},
            "too wide for registers": add_norm(2, 16392),
            "float32 weights": add_norm(300, 384, weights=np.float32),
            "several rows to a warp": add_norm(2100, 776),
            "one vector": add_norm(40),
            "no rows": add_norm(0, 8),
            "large offset": add_norm_of([1e4] * 8, [0, 1, 2, 3] * 2),
            "constant row": add_norm_of([0.7] * 312, [0.4] * 312),
            "sum past float16": add_norm_of([6e4, 5e4, 6e4, 4e4] * 2, [6e4] * 8),
        },
        backward=("width 7", "float32 weights", "width 2056", "several rows to a warp", "large offset", "no rows"),
        wrong_types={
            r"residual must have shape \[..., E\] with ... = \(2,\), E = 4, got \(2, 5\)": lambda d: Args(
                d.floats(2, 4), d.floats(2, 5), d.floats(4), d.floats(4)
            ),
            "residual must be bfloat16 like the other arrays, got float32": lambda d: Args(
                d.floats(4), np.ones(4, np.float32), d.floats(4), d.floats(4)
            ),
            "ln_weight must be bfloat16 or float32, got float16": add_norm(2, 4, weights=np.float16),
            "input must be float32 or float16 or bfloat16, got int32": lambda d: Args(*[d.ints(3, 4)] * 4),
        },
    ),
    Spec(
        dropout_add_norm,
        lambda x, residual, w, b, epsilon, seeds, rate: layer_norm(dropout(x, seeds, rate) + residual, w, b, epsilon),
        cases={
            "two row axes": dropped(3, 5, 64),
            "float32 weights": dropped(301, 768, rate=0.1, weights=np.float32),
            "several rows to a warp": dropped(2101, 376, rate=0.9),
            **{f"width {width}": dropped(9, width) for width in (7, 1024, 2056)},
        },
        backward=("float32 weights", "several rows to a warp", "width 7", "width 1024"),
    ),
    Spec(
        jax_ops.bert_embedding,
        embedding_oracle,
        cases={
            "padded ids": embedding(64, 3, 5),
            **{f"width {width}": embedding(width, 37) for width in (7, 384, 770, 1032)},
            "int64 ids": embedding(8, 2, token_ids=[49, 0]),
            "no ids": embedding(8, 0),
            "frequent ids": embedding(40, 9000),
        },
        backward=("width 7", "frequent ids", "no ids"),
        wrong_values={
            "token_ids holds 50, outside the 50 rows of token_weight": embedding(8, 2, token_ids=[1, 50]),
            "pos_ids holds -1": embedding(7, 2, pos_ids=[-1, 0]),
        },
        wrong_types={"type_ids must be int32 or int64, got float32": embedding(8, 1, type_ids=[0.0])},
    ),
]
