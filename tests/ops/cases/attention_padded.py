import itertools

import jax
import numpy as np

import jax_ops
from tests.ops.attention.attention_oracle import hashed_factors
from tests.ops.spec import Args, Spec


def sequences(queries, keys, length_q, length_k, ids):
    """The rows of the queries and of the keys, for each sequence in one entry of the batch."""
    if ids is None:
        yield np.arange(queries)[:length_q], np.arange(keys)[:length_k]
        return
    for segment, run in itertools.groupby(range(queries), ids.__getitem__):
        rows = np.array(list(run))
        if segment:
            yield rows[rows < length_q], rows[rows < length_k]


def scores_oracle(q, k, ahead, scale=None, is_causal=False, local_window_size=None, softcap=None, **tables):
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if "alibi_slopes" in tables:
        scores -= tables["alibi_slopes"][:, None, None] * abs(ahead)
    if "relative_bias" in tables:
        radius = tables["relative_bias"].shape[1] // 2
        scores += tables["relative_bias"][:, ahead.clip(-radius, radius) + radius]
    left, right = np.broadcast_to(np.inf if local_window_size is None else local_window_size, 2)
    return np.where((-left <= ahead) & (ahead <= (0 if is_causal else right)), scores, -np.inf)


def padded_oracle(
    q, k, v, bias=None, mask=None, *, query_seq_lengths=None, key_value_seq_lengths=None, segment_ids=None, **how
):
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    k, v = (np.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    dense = np.where(True if mask is None else mask, 0 if bias is None else bias, -np.inf)
    dense = np.broadcast_to(dense, (batch, heads, queries, keys))
    out, lse = np.zeros(q.shape), np.full(q.shape[:-1], -np.inf)
    for b in range(batch):
        length_q = queries if query_seq_lengths is None else query_seq_lengths[b]
        length_k = keys if key_value_seq_lengths is None else key_value_seq_lengths[b]
        for i, j in sequences(queries, keys, length_q, length_k, None if segment_ids is None else segment_ids[b]):
            scores = scores_oracle(q[b, i], k[b, j], j - i[:, None], **how) + dense[b][:, i[:, None], j]
            total = np.logaddexp(np.logaddexp.reduce(scores, -1).T, how.get("sinks", -np.inf))
            weights = np.nan_to_num(np.exp(scores - total.T[..., None]))
            if rate := how.get("dropout_rate"):
                seeds = np.asarray(jax.random.bits(how["dropout_key"], (batch, heads)))[b]
                weights *= hashed_factors(seeds, i, len(j), rate)
            out[b, i], lse[b, i] = (weights @ v[b, j].transpose(1, 0, 2)).transpose(1, 0, 2), total
    return (out, lse) if how.get("return_lse") else out


def runs(*rows):
    """Segment ids from a list of `(id, length)` for each entry of the batch."""
    return np.int32([[segment for segment, length in row for _ in range(length)] for row in rows])


def padded(shape, kv_heads, keys=None, *, lengths_q=None, lengths_k=None, ids=None, tables=False, **how):
    """Queries of `shape`. All padding is NaN."""
    batch, queries, heads, size = shape

    def operand(d, width, lengths, heads):
        x = d.padded([width] * batch if lengths is None else lengths, width, heads, size)
        return x if ids is None else np.where((ids == 0)[..., None, None], d.array(np.nan), x)

    def case(d):
        q = operand(d, queries, lengths_q, heads)
        k, v = (operand(d, queries if keys is None else keys, lengths_k, kv_heads) for _ in "kv")
        layout = {"query_seq_lengths": lengths_q, "key_value_seq_lengths": lengths_k, "segment_ids": ids}
        arrays = {name: np.int32(x) for name, x in layout.items() if x is not None}
        if tables:
            arrays["alibi_slopes"] = np.float32(d.rng.uniform(0.01, 0.3, heads))
            arrays["relative_bias"] = np.float32(d.rng.standard_normal((heads, 7)))
            arrays["sinks"] = np.float32(d.rng.standard_normal(heads))
        return Args(q, k, v, **arrays, **how)

    return case


def dense(d):
    q, k, v = d.padded([5, 3], 5, 4, 8), *(d.floats(2, 6, 2, 8) for _ in "kv")
    mask = d.rng.random((2, 1, 5, 6)) < 0.7
    mask[:, :, 1] = False  # a query that sees no key
    return Args(q, k, v, d.floats(4, 1, 6), mask, query_seq_lengths=np.int32([5, 3]), softcap=2.0, return_lse=True)


def with_ids(ids, keys=4):
    return lambda d: Args(d.floats(2, 4, 1, 8), *[d.floats(2, keys, 1, 8)] * 2, segment_ids=ids)


def plain(*dense, **how):
    return lambda d: Args(*[d.floats(2, 4, 2, 8)] * 3, *dense, **how)


# Id 0 stands at the start, in the middle and at the end; ids come back; and a run ends a row as the next begins it.
SHORT_RUNS = runs([(0, 1), (1, 3), (2, 1), (1, 2), (0, 2), (3, 4)], [(3, 6), (-7, 1), (2, 5), (0, 1)])
LONG_RUNS = runs(
    [(1, 63), (2, 2), (0, 62), (2, 130), (1, 1), (2, 1), (0, 41)],
    [(0, 70), (5, 64), (4, 129), (5, 37)],
    [(0, 300)],
    [(9, 300)],
)
# No softcap: with a GPU's approximate tanh, the lse is less exact than the contract asks of a float32 result.
VARIANTS = {"tables": True, "return_lse": True, "dropout_rate": 0.25, "dropout_key": np.uint32([3, 4])}

SPECS = [
    Spec(
        jax_ops.dot_product_attention,
        padded_oracle,
        tolerance=5e-6,
        cases={
            "short segments": padded((2, 13, 4, 32), 2, ids=SHORT_RUNS, lengths_k=[11, 10], is_causal=True),
            "variants": padded(
                (2, 13, 2, 32),
                1,
                ids=SHORT_RUNS,
                lengths_q=[12, 9],
                local_window_size=(3, 1),
                **VARIANTS,
            ),
            "segments across tiles": padded((4, 300, 2, 64), 1, ids=LONG_RUNS),
            "every token a segment": padded((2, 70, 1, 32), 1, ids=np.arange(140).reshape(2, 70) % 3),
            "causal cross": padded(
                (3, 130, 2, 96), 2, 200, lengths_q=[130, 65, 7], lengths_k=[64, 200, 0], is_causal=True
            ),
            "more queries than the window reaches": padded((2, 150, 2, 20), 1, 40, local_window_size=9),
            "one token": padded((3, 1, 2, 64), 2, ids=runs([(4, 1)], [(4, 1)], [(0, 1)])),
            "no keys": padded((2, 3, 2, 64), 1, 0, tables=True),
            "no batch": padded((0, 5, 2, 64), 1, ids=np.zeros((0, 5)), tables=True),
            "dense": dense,
        },
        transformed=("short segments", "variants"),
        backward=("segments across tiles", "causal cross"),
        has_kernel=lambda platform, arrays: not any(x.dtype == bool for x in arrays),
        wrong_values={
            "query_seq_lengths holds 900": plain(query_seq_lengths=np.int32([900, -5])),
            "key_value_seq_lengths holds 900": plain(
                key_value_seq_lengths=np.int32([-5, 900]), segment_ids=np.ones((2, 4), np.int32)
            ),
        },
        wrong_types={
            r"segment_ids must have shape \[B, S\] with B = 2, S = 4, got \(4,\)": with_ids(np.ones(4, np.int32)),
            "segment_ids must be int32 or int64, got float32": with_ids(np.ones((2, 4), np.float32)),
            "segment_ids need as many keys as queries": with_ids(np.ones((2, 4), np.int32), keys=5),
            r"bias must broadcast to \[B, H, S, Sk\]": plain(np.ones((3, 4, 4), np.float32)),
            "mask must be bool, got float32": plain(None, np.ones((4, 4), np.float32)),
            "local_window_size must not be negative": plain(local_window_size=(3, -1)),
            "return_lse and return_residual": plain(return_lse=True, return_residual=True),
            "query must have shape": lambda d: Args(*[d.floats(4, 8)] * 3),
            "the 3 query heads must be a multiple of the key/value heads, got 2": padded((1, 2, 3, 8), 2),
        },
    )
]
