import itertools

import jax
import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec, offsets


def dropout_factors(heads, rows, keys, *, dropout_key=None, dropout_rate=0, **limits):
    def mix(x):
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            x = (x ^ x >> shift) * factor % 2**32
        return x

    if not dropout_rate:
        return 1
    seeds = np.asarray(jax.random.bits(dropout_key, (heads, 1, 1)), np.uint64)
    rows, keys = np.array(rows, np.uint64)[:, None], np.arange(keys, dtype=np.uint64)
    draws = mix((mix(seeds ^ mix(rows)) + keys * 0x9E3779B9) % 2**32)
    return (draws >> 8 >= int(dropout_rate * 2**24)) / (1 - dropout_rate)


def attention_oracle(q, k, v, cuts_q, cuts_k=None, *, scale=None, causal=False, alibi_slopes=None, **rest):
    out = np.zeros(q.shape)
    heads, size = q.shape[1:]
    k, v = (np.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
    spans = zip(itertools.pairwise(cuts_q), itertools.pairwise(cuts_q if cuts_k is None else cuts_k), strict=True)
    for (q0, q1), (k0, k1) in spans:
        if q0 == q1 or k0 == k1:
            continue
        scores = q[q0:q1].transpose(1, 0, 2) @ k[k0:k1].transpose(1, 2, 0) * (size**-0.5 if scale is None else scale)
        behind = np.arange(q0 - q1, 0)[:, None] - np.arange(k0 - k1, 0)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * abs(behind)
        if causal:
            scores[:, behind < 0] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = np.nan_to_num(weights / weights.sum(-1, keepdims=True))
        weights *= dropout_factors(heads, range(q0, q1), k1 - k0, **rest)
        out[q0:q1] = (weights @ v[k0:k1].transpose(1, 0, 2)).transpose(1, 0, 2)
    return out


def qkv_oracle(qkv, cuts, *, num_kv_heads=None, **how):
    kv_heads = num_kv_heads or qkv.shape[1] // 3
    return attention_oracle(*np.split(qkv, [-2 * kv_heads, -kv_heads], axis=1), cuts, **how)


def slopes(d, heads, alibi):
    return {"alibi_slopes": d.rng.uniform(0.01, 0.5, heads).astype(np.float32)} if alibi else {}


def cross(lengths_q, lengths_k, heads, kv_heads, size, alibi=False, **how):
    def case(d):
        q, k, v = d.packed(lengths_q, heads, size), *(d.packed(lengths_k, kv_heads, size, spare=5) for _ in range(2))
        limits = {"max_seq_len_q": max(lengths_q, default=0), "max_seq_len_k": max(lengths_k, default=0)}
        return Args(q, k, v, offsets(lengths_q), offsets(lengths_k), **limits | how, **slopes(d, heads, alibi))

    return case


def fused(lengths, heads, kv_heads, size, alibi=False, spare=3, **how):
    def case(d):
        qkv = d.packed(lengths, heads + 2 * kv_heads, size, spare=spare)
        options = {"max_seq_len": max(lengths, default=0), "num_kv_heads": kv_heads} | how
        return Args(qkv, offsets(lengths), **options, **slopes(d, heads, alibi))

    return case


def level_scores(level):
    """Every score lies within a few units of `level`, and is exact in float32."""

    def case(d):
        q, k = np.zeros((2, 70, 1, 32))
        q[..., 0], k[..., 0], q[..., 1], k[..., 1] = 250, level / 250, 1, d.ints(4, 70, 1)
        return Args(d.array(q), d.array(k), d.floats(70, 1, 32), offsets([70]), max_seq_len_q=70, scale=1.0)

    return case


DROPOUT = {"dropout_rate": 0.25, "dropout_key": np.uint32([3, 4])}


def rising_scores(d):
    """Later keys score far higher than the first ones, for some queries, so the running maximum must follow."""
    q, k, v = (d.floats(300, 1, 64) for _ in range(3))
    q[:, 0, 0], k[:, 0, 0] = np.arange(300) % 20 - 4, np.arange(300) // 50 * 2
    return Args(q, k, v, offsets([300]), max_seq_len_q=300)


TILE_EDGES = [1, 15, 16, 17, 0, 31, 33, 63, 64, 65, 127, 128, 129, 257]

SPECS = [
    Spec(
        jax_ops.varlen_attention,
        attention_oracle,
        tolerance=5e-6,
        cases={
            "everything": cross([3, 0, 9, 4, 2], [5, 2, 6, 4, 0], 4, 2, 32, causal=True, alibi=True),
            "cross": cross([70, 1, 130, 0], [3, 200, 129, 9], 2, 1, 64),
            "causal cross": cross([70, 1, 200, 5], [3, 200, 129, 300], 2, 2, 128, causal=True),
            "alibi": cross([66, 20], [150, 7], 3, 3, 64, alibi=True, scale=-0.2),
            "dropout": cross([70, 3], [130, 40], 2, 1, 64, **DROPOUT),
            "odd head size": cross([5, 40], [33, 2], 2, 1, 7),
            "large head size": cross([5, 9], [9, 4], 1, 1, 320, causal=True),
            "scores near -1e5": level_scores(-1e5),
            "scores near 1e4": level_scores(1e4),
            "rising scores": rising_scores,
            "no keys": cross([4], [0], 1, 1, 64),
            "no sequences": cross([], [], 1, 1, 64),
        },
        backward=("everything", "cross", "causal cross", "alibi", "dropout", "large head size", "no keys"),
        wrong_values={
            "cu_seq_lens_k has a sequence of length 90, longer than max_seq_len_k = 8": cross(
                [4], [90], 1, 1, 64, max_seq_len_k=8
            ),
            "cu_seq_lens_q must not decrease": lambda d: Args(
                *[d.floats(9, 1, 64)] * 3, np.int32([0, 9, -70, 9, 0, 9, 0, 700]), max_seq_len_q=9
            ),
        },
        wrong_types={"the 3 query heads must be a multiple of the key/value heads, got 2": cross([1], [1], 3, 2, 8)},
    ),
    Spec(
        jax_ops.varlen_attention_qkv,
        qkv_oracle,
        tolerance=5e-6,
        cases={
            "grouped causal": fused([6, 0, 11], 4, 2, 32, causal=True, alibi=True),
            **{f"tile edges, head size {size}": fused(TILE_EDGES, 2, 2, size) for size in (32, 64, 128)},
            "causal tile edges": fused(TILE_EDGES, 3, 1, 64, causal=True),
            "dropout": fused([9, 70], 2, 1, 20, causal=True, alibi=True, **DROPOUT),
            "short texts": fused([5, 30, 12, 1, 44, 9, 17, 3] * 4, 12, 12, 32, spare=200, max_seq_len=128),
            "one long text": fused([700], 2, 2, 64, spare=0),
            "many sequences": fused([1, 0, 2] * 22_000, 1, 1, 32),
        },
        backward=("tile edges, head size 32", "causal tile edges", "dropout", "many sequences"),
        wrong_values={
            "cu_seq_lens reaches 900": lambda d: Args(d.floats(9, 3, 32), np.int32([0, 900]), max_seq_len=900)
        },
        wrong_types={r"qkv must have shape \[T, 3H, D\], got \(4, 4, 8\)": fused([1], 2, 1, 8, num_kv_heads=None)},
    ),
]
