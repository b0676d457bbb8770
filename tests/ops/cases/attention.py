import functools

import numpy as np

import jax_ops
from tests.ops.attention.attention_oracle import attention_oracle
from tests.ops.spec import Args, Spec, offsets


def qkv_oracle(qkv, cuts, *, num_kv_heads=None, **how):
    kv_heads = num_kv_heads or qkv.shape[1] // 3
    return attention_oracle(*np.split(qkv, [-2 * kv_heads, -kv_heads], axis=1), cuts, **how)


def slopes(d, heads, alibi):
    return {"alibi_slopes": d.rng.uniform(0.01, 0.5, heads).astype(np.float32)} if alibi else {}


def tables(d, heads, alibi=False, radius=None, sinks=False):
    drawn = slopes(d, heads, alibi)
    if radius is not None:
        drawn["relative_bias"] = d.rng.standard_normal((heads, 2 * radius + 1), np.float32)
    if sinks:
        drawn["sinks"] = d.rng.uniform(0, 4, heads).astype(np.float32)
    return drawn


def cross(lengths_q, lengths_k, heads, kv_heads, size, alibi=False, radius=None, sinks=False, **how):
    def case(d):
        q, k, v = d.packed(lengths_q, heads, size), *(d.packed(lengths_k, kv_heads, size, spare=5) for _ in range(2))
        limits = {"max_seq_len_q": max(lengths_q, default=0), "max_seq_len_k": max(lengths_k, default=0)}
        keywords = limits | how | tables(d, heads, alibi, radius, sinks)
        return Args(q, k, v, offsets(lengths_q), offsets(lengths_k), **keywords)

    return case


def fused(lengths, heads, kv_heads, size, alibi=False, radius=None, sinks=False, spare=3, **how):
    def case(d):
        qkv = d.packed(lengths, heads + 2 * kv_heads, size, spare=spare)
        options = {"max_seq_len": max(lengths, default=0), "num_kv_heads": kv_heads} | how
        return Args(qkv, offsets(lengths), **options, **tables(d, heads, alibi, radius, sinks))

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


def wrong_variants(case):
    """`wrong_types` for an op with two heads, of which `case(**keywords)` gives a case."""

    def with_table(**table):
        def changed(d):
            right = case()(d)
            return right.apply(Args, right.arrays, **table)

        return changed

    return {
        "local_window_size must not be negative, got -1": case(local_window_size=-1),
        "local_window_size must not be negative, got -2": case(local_window_size=(3, -2)),
        "local_window_size must be an integer, got 1.5": case(local_window_size=(1.5, 2)),
        "local_window_size must be an integer or a pair": case(local_window_size=(1, 2, 3)),
        "softcap must be positive .* got 0.0": case(softcap=0),
        "softcap must be positive .* got -30.0": case(softcap=-30.0),
        "softcap must be positive .* got nan": case(softcap=float("nan")),
        r"relative_bias .* of odd width, got \(2, 4\)": with_table(relative_bias=np.zeros((2, 4), np.float32)),
        r"relative_bias .* got \(5,\)": with_table(relative_bias=np.zeros(5, np.float32)),
        r"relative_bias .* got \(3, 5\)": with_table(relative_bias=np.zeros((3, 5), np.float32)),
        "relative_bias .* got float16": with_table(relative_bias=np.zeros((2, 5), np.float16)),
        r"sinks .* got \(3,\)": with_table(sinks=np.zeros(3, np.float32)),
    }


# test_attention_variants.py has the variants one by one, and at every head size.
EVERY_TABLE = {"alibi": True, "radius": 2, "sinks": True}
TILE_EDGES = [1, 15, 16, 17, 0, 31, 33, 63, 64, 65, 127, 128, 129, 257]

SPECS = [
    Spec(
        jax_ops.varlen_attention,
        attention_oracle,
        tolerance=5e-6,
        cases={
            "everything": cross([3, 0, 9, 4, 2], [5, 2, 6, 4, 0], 4, 2, 32, causal=True, alibi=True),
            "variants": cross([3, 0, 9, 4], [5, 2, 6, 0], 4, 2, 8, local_window_size=(3, 1), softcap=2, **EVERY_TABLE),
            "lse": cross([3, 0, 9, 4], [5, 2, 6, 0], 2, 1, 8, causal=True, radius=2, return_lse=True),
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
        transformed=("everything", "variants", "lse"),
        backward=("everything", "cross", "causal cross", "alibi", "dropout", "large head size", "no keys"),
        wrong_values={
            "cu_seq_lens_k has a sequence of length 90, longer than max_seq_len_k = 8": cross(
                [4], [90], 1, 1, 64, max_seq_len_k=8
            ),
            "cu_seq_lens_q must not decrease": lambda d: Args(
                *[d.floats(9, 1, 64)] * 3, np.int32([0, 9, -70, 9, 0, 9, 0, 700]), max_seq_len_q=9
            ),
        },
        wrong_types={
            "the 3 query heads must be a multiple of the key/value heads, got 2": cross([1], [1], 3, 2, 8),
            **wrong_variants(functools.partial(cross, [1], [1], 2, 1, 8)),
        },
    ),
    Spec(
        jax_ops.varlen_attention_qkv,
        qkv_oracle,
        tolerance=5e-6,
        cases={
            "grouped causal": fused([6, 0, 11], 4, 2, 32, causal=True, alibi=True),
            "variants": fused([6, 0, 11], 4, 2, 8, local_window_size=3, return_lse=True, **EVERY_TABLE),
            **{f"tile edges, head size {size}": fused(TILE_EDGES, 2, 2, size) for size in (32, 64, 128)},
            "causal tile edges": fused(TILE_EDGES, 3, 1, 64, causal=True),
            "dropout": fused([9, 70], 2, 1, 20, causal=True, alibi=True, **DROPOUT),
            "short texts": fused([5, 30, 12, 1, 44, 9, 17, 3] * 4, 12, 12, 32, spare=200, max_seq_len=128),
            "one long text": fused([700], 2, 2, 64, spare=0),
            "many sequences": fused([1, 0, 2] * 22_000, 1, 1, 32),
        },
        transformed=("grouped causal", "variants"),
        backward=("tile edges, head size 32", "causal tile edges", "dropout", "many sequences"),
        wrong_values={
            "cu_seq_lens reaches 900": lambda d: Args(d.floats(9, 3, 32), np.int32([0, 900]), max_seq_len=900)
        },
        wrong_types={
            r"qkv must have shape \[T, 3H, D\], got \(4, 4, 8\)": fused([1], 2, 1, 8, num_kv_heads=None),
            **wrong_variants(functools.partial(fused, [1], 2, 1, 8)),
        },
    ),
]
