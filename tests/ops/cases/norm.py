import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec


def layer_norm(x, weight, bias, epsilon=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * weight + bias


def add_norm(*shape, weights=None, **how):
    def case(d):
        weight, bias = (d.floats(shape[-1]).astype(weights or d.dtype) for _ in range(2))
        return Args(d.floats(*shape), d.floats(*shape), weight, bias, **how)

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


SPECS = [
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
